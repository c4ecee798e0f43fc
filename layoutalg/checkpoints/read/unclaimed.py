"""Refuses the weights whose values would be wrong without a tensor that no format has claimed."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from math import prod

from layoutalg.checkpoints.config.quantization import Quantization
from layoutalg.checkpoints.conventions import native
from layoutalg.checkpoints.files.stored import Entry, Shape

_CHANGES_THE_PRODUCT = {
    "a pre-scale of the inputs (AWQ)": r"(pre_quant|act_pre|smooth)_scale$",
    "a low-rank factor (SVDQuant)": r"(svdquant_lora_[ab]|lora_down|lora_up)$",
    "a zero point": r"weight_zero_point$",
    "a permutation of the blocks": r"weight_g_idx$",
}
_ANY_CHANGE, _NOT_APPLIED = "|".join(_CHANGES_THE_PRODUCT.values()), "which layoutalg cannot apply"
_OF_ACTIVATIONS = re.compile(
    r"(^|[_.])(input|output|act|activation)(_global|_per_tensor|_quantizer\._?)?_?"
    r"(scale(_ub)?|amax|zero_point)($|\.)|scale_input$|qscale_act$"
)
_HARMLESS = re.compile(
    r"(^|\.)(([qkv]|kv|prob)_(scale|zero_point|bmm_quantizer\..*)|(?!exponent)\w*bias|lora_[AB]"
    r"|weight_shape|comfy_quant|weight_quantizer\._amax|\w*mask)$"
)
"""The cache's scales, biases, adapters, and records from which a stored scale was made."""
_SCALE_WORD = re.compile(
    r"[wqg]?scales?|scaling|amax|absmax|q?zeros?|exponents?|sf|gs|scb|alphas?|quant|codebooks?"
)
_QUALIFIERS = {"weight", "weights", "global", "inv", "per", "tensor"}
_PACKED = re.compile(r"weight_packed|q?weight|\w*_qdata|\w*_blocks")
"""Names that only codes have, if the tensor is of integers."""
_NOT_CODES = re.compile("mask|ids?$|idx|index|indices|position|bias|token|table|shape")


def refuse_doubtful_weights(
    entries: dict[str, Entry], quantization: Quantization, unopened: list[str], named: str | None
) -> Iterator[Entry]:
    """Give a problem to each weight whose stored numbers may not be its values.

    `unopened` are the tensors in the model's other shards, if only one shard was opened. `named` is
    a convention that the user or `save` has vouched for, so only a scale's name raises doubt.
    """
    others = {name: e.shape for name, e in entries.items() if not e.is_quantized}
    others |= dict.fromkeys(unopened, ())
    neighbours = find_neighbours({name: entry.shape for name, entry in entries.items()}, others)
    # Without a config, FP8 numbers may be a plain cast of the weights.
    has_scaled_fp8 = any(e.kind.startswith("float8") and e.is_quantized for e in entries.values())
    fp8_needs_a_scale = quantization.method == "fp8" or bool(quantization.fields and has_scaled_fp8)
    for name, entry in entries.items():
        beside = neighbours.get(name, [])
        if named and entry.convention == named:
            beside = [n for n in beside if _is_a_scale(n) or re.search(_ANY_CHANGE, n)]
        if quantization.rotates_activations and len(entry.shape) > 1:
            problem = "the config's 'transform_config' rotates activations, " + _NOT_APPLIED
            yield entry._replace(problem=problem, is_damaged=True)
        elif entry.problem or entry.convention == native.NAME:
            yield entry
        else:
            yield _judge(entry, beside, unopened, fp8_needs_a_scale)


def _judge(weight: Entry, beside: list[str], unopened: list[str], fp8_needs_a_scale: bool) -> Entry:
    for what, pattern in _CHANGES_THE_PRODUCT.items():
        if weight.convention and (found := [name for name in beside if re.search(pattern, name)]):
            return weight._replace(
                problem=f"{found[0]!r} is {what}, {_NOT_APPLIED}", is_damaged=True
            )
    last = weight.name.rpartition(".")[2]
    is_integer = "int" in weight.kind or weight.kind.startswith(("F4", "F6"))
    is_fp8 = weight.kind.startswith("float8")
    needs_a_scale = (is_integer or (is_fp8 and fp8_needs_a_scale)) and _PACKED.fullmatch(last)
    if weight.is_quantized or is_fp8:
        cause = "may be a scale, in a format that is not read here"
    elif is_integer and not _NOT_CODES.search(last):
        cause = f"may scale these {weight.kind} codes, in a format that is not read here"
    else:  # floats need no scale, unless it is named as theirs
        beside = [name for name in beside if re.match(rf"{re.escape(weight.name)}_\w*scale", name)]
        cause = "may or may not have been applied to it"
    if apart := [name for name in beside if name in unopened]:
        problem = f"its scale {apart[0]!r} is in another shard; name the model's folder"
    elif beside:
        problem = f"{' and '.join(map(repr, beside))} beside it {cause}"
    elif needs_a_scale and weight.size > 1 and not weight.is_quantized:
        problem = f"it is {weight.kind} codes, and no scale is beside it"
    else:
        return weight
    problem += "; `stored` gives the file's own tensors"
    return weight._replace(problem=problem, is_quantized=True)


def find_neighbours(
    tensors: Mapping[str, Shape], others: Mapping[str, Shape]
) -> dict[str, list[str]]:
    """For each weight among `tensors`, find the `others` that might be needed to decode it.

    Those are the smaller tensors of a linear layer's module, and any tensor whose name is the
    weight's with a word such as "scale" added, as `scales.up` and `up_scale` are to `up.weight`.
    """
    weights: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for name, shape in tensors.items():
        module, _, last = name.rpartition(".")
        if (len(shape) > 1 or _PACKED.fullmatch(last)) and not _is_a_scale(last):
            is_the_modules = module and re.fullmatch("_?q?weight.*|_data|codes|W_q", last)
            words = _split_words(module if is_the_modules else re.sub("[._]blocks$", "", name))
            weights[_drop_qualifiers(words)].append(name)
    found = defaultdict(list)
    for name, shape in others.items():
        if _HARMLESS.search(name):
            continue
        module, _, last = name.rpartition(".")
        owners = [f"{module}.weight"] if last != "weight" and f"{module}.weight" in tensors else []
        if _is_a_scale(name) and not owners:
            owners = next((weights[key] for key in _list_owners(name) if key in weights), [])
        for owner in owners:
            # Layers that were fused may keep an activations' scale each.
            is_few = prod(shape) <= 8 * prod(tensors[owner][:-2])
            is_smaller = _is_a_scale(last) or prod(shape) < prod(tensors[owner])
            is_a_norm = name.count("norm") > owner.count("norm")
            is_of_activations = is_few and _OF_ACTIVATIONS.search(name)
            if owner != name and is_smaller and not (is_a_norm or is_of_activations):
                found[owner].append(name)
    return found


def _list_owners(scale: str) -> Iterator[tuple[str, ...]]:
    """List the words that the name of a scale's weight may have, the likeliest first."""
    words = _split_words(scale)
    last = max(i for i, word in enumerate(words) if _SCALE_WORD.fullmatch(word))
    rest = _drop_qualifiers([word for word in words if not _SCALE_WORD.fullmatch(word)])
    other_parts = ".".join(part for part in scale.split(".") if not _is_a_scale(part))
    yield from (rest[:end] for end in range(len(rest), -1, -1) if end or "." not in scale)
    yield from map(_drop_qualifiers, (_split_words(other_parts), words[last + 1 :]))


def _is_a_scale(name: str) -> bool:
    return any(map(_SCALE_WORD.fullmatch, _split_words(name)))


def _split_words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.lower())


def _drop_qualifiers(words: list[str]) -> tuple[str, ...]:
    return tuple(word for word in words if word not in _QUALIFIERS)
