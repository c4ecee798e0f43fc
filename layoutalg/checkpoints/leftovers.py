"""Accounts for the scales and codes that no convention has claimed.

Each scale beside a weight is the activations', or is part of a layer in a known format such as FP8,
or puts that weight in doubt. So does a tensor of integers that looks like codes. Any other small
tensor beside a weight gets a remark, which only `inspect` shows.
"""

import re
from collections import defaultdict
from dataclasses import replace
from math import prod

from layoutalg.checkpoints.conventions import compressed_tensors, native
from layoutalg.checkpoints.neighbours import Weights, is_a_scale, is_filed_as_a_scale, leaf
from layoutalg.checkpoints.stated import Stated
from layoutalg.checkpoints.stored import Entry

_NOT_APPLIED = {
    "a pre-scale of the inputs (AWQ)": r"(pre_quant|act_pre|smooth)_scale$",
    "a low-rank factor (SVDQuant)": r"(svdquant_lora_[ab]|lora_down|lora_up)$",
    "a zero point": r"weight_zero_point$",
    "a permutation of the blocks": r"weight_g_idx$",
}
_OF_THE_CACHE = re.compile(r"([qkv]|kv|prob)_(scale|zero_point|bmm_quantizer\..*)")
_OF_ACTIVATIONS = re.compile(
    r"(^|[_.])((input|output|act|activation)(_global|_per_tensor|_quantizer\._?)?_?"
    r"(scale(_ub)?|amax|zero_point)|scale_input|qscale_act)$"
)
_LEARNT = re.compile(r"(logit|layer|per_expert)_scale|scale_shift_table")
"""Parameters of float models, which their own code applies to a layer's outputs."""
_HARMLESS = ("bias", "weight_shape", "comfy_quant")
_OF_A_KNOWN_LAYER = re.compile(r"(^|[_.])(scale(_inv|_weight)?|zero_point|SCB|qscale_weight)$")
_SAYS_PACKED = re.compile("packed|qweight|qdata|blocks")
_CODE_TYPES = re.compile(r"u?int(8|16|32)|F[46].*")
_NOT_CODES = re.compile("mask|ids?$|idx|index|indices|position|bias|token|table|shape")
_ALONE = "it is named as a scale, and no weight is beside it"
_RAW = "; `stored` gives the file's own tensors"


def accounted(entries: dict[str, Entry], stated: Stated, apart: list[str]) -> dict[str, Entry]:
    """The same entries, each saying what lies beside it unapplied.

    `apart` are the tensors of the model's shards that were not opened.
    """
    weights = {name: entry for name, entry in entries.items() if _is_a_weight(entry)}
    named = Weights(weights, {name for name, entry in weights.items() if _is_quantized(entry)})
    beside: dict[str, dict[str, str]] = defaultdict(dict)
    near: dict[str, list[str]] = defaultdict(list)
    result = dict(entries)
    for name, entry in entries.items():
        if entry.convention or (name.endswith(_HARMLESS) and not is_a_scale(leaf(name))):
            continue
        owners, rest, is_loose = named.place_of(name)
        for owner in owners:
            if not _is_of_activations(rest, entry, weights[owner]):
                near[owner] += [name] * _may_be_a_scale(entry, rest, weights[owner])
                is_a_layer = leaf(name) == "weight" and entry.size >= weights[owner].size
                beside[owner] |= {} if is_loose or is_a_layer else {name: rest}
        if not owners and is_a_scale(rest) and "weight" in rest and name not in weights:
            result[name] = replace(entry, doubt=_ALONE)
        elif not owners and is_filed_as_a_scale(name):
            result[name] = replace(entry, remark=_ALONE)
    for name, entry in weights.items():
        if not entry.convention:
            scales = [entries[other] for other, rest in beside[name].items() if is_a_scale(rest)]
            others = [other for other, rest in beside[name].items() if not is_a_scale(rest)]
            result[name] = _with_strangers(_passed_through(result[name], scales, stated), others)
        elif beside[name] and not entry.problem:
            result[name] = _decoded(entry, beside[name])
    for name, names in near.items():
        result[name] = _remarked(result[name], names)
    for name in apart:
        owners, rest, is_loose = named.place_of(name)
        is_of_activations = _OF_THE_CACHE.fullmatch(rest) or _OF_ACTIVATIONS.search(rest)
        for owner in owners if is_a_scale(rest) and not (is_of_activations or is_loose) else ():
            doubt = f"its scale {name!r} is in another shard; name the model's folder"
            result[owner] = replace(result[owner], doubt=doubt)
    return result


def _is_fp8(entry: Entry) -> bool:
    return entry.kind.startswith("float8")


def _holds_codes(entry: Entry) -> bool:
    last = leaf(entry.name)
    if last == "weight" or _SAYS_PACKED.search(last):  # such a name may be flat, or in wide words
        is_likely = entry.size > 1 and ("int" in entry.kind or _CODE_TYPES.fullmatch(entry.kind))
    else:
        is_likely = len(entry.shape) > 1 and _CODE_TYPES.fullmatch(entry.kind)
    return bool(is_likely) and not _NOT_CODES.search(last)


def _is_quantized(entry: Entry) -> bool:
    return bool(entry.convention) or _is_fp8(entry) or _holds_codes(entry)


def _is_a_weight(entry: Entry) -> bool:
    is_shaped = len(entry.shape) > 1 or _holds_codes(entry)
    return bool(entry.convention) or (is_shaped and not is_a_scale(leaf(entry.name)))


def _is_of_activations(rest: str, scale: Entry, weight: Entry) -> bool:
    """One that has a number for each channel changes the product, whatever it is called."""
    if _OF_THE_CACHE.fullmatch(rest) or (_LEARNT.fullmatch(rest) and not _is_quantized(weight)):
        return True
    experts = prod(weight.shape[:-2])
    is_small = scale.size <= 8 * experts  # layers that were fused may keep one each
    return is_small and bool(_OF_ACTIVATIONS.search(rest))


def _may_be_a_scale(entry: Entry, rest: str, weight: Entry) -> bool:
    is_known = _NOT_CODES.search(rest) or "lora" in rest.lower()
    return is_a_scale(rest) or (entry.size < weight.size and not is_known)


def _remarked(weight: Entry, near: list[str]) -> Entry:
    """Names the tensors that are too like a float model's own to put the weight in doubt."""
    said = weight.doubt or weight.problem or ""
    names = tuple(name for name in near if name not in weight.unapplied and repr(name) not in said)
    remark = f"{_listed(names)} beside it is not applied, which is wrong if that is its scale"
    return replace(weight, remark=remark) if names else weight


def _decoded(weight: Entry, beside: dict[str, str]) -> Entry:
    """A weight that a convention has read, with more tensors in its module."""
    for what, pattern in _NOT_APPLIED.items():
        for name in (name for name in beside if re.search(pattern, name)):
            problem = f"{name!r} is {what}, which layoutalg cannot apply"
            broken = Entry.broken(weight.name, weight.parts, weight.convention or "", problem)
            return replace(broken, kind=weight.kind, shape=weight.shape)
    is_ours, is_linear = weight.convention == native.NAME, leaf(weight.name) == "weight"
    if scales := tuple(name for name, rest in beside.items() if is_a_scale(rest)):
        is_its_own = is_linear or any(name.startswith(weight.name) for name in scales)
        doubt = f"{_listed(scales)} beside it may be a scale, and is not applied{_RAW}"
        # The largest magnitude is what a stored tensor scale was made from.
        is_spent = len(weight.parts) == 3 and all(name.endswith("amax") for name in scales)
        is_withheld = is_its_own and not is_ours and not is_spent
        return replace(weight, unapplied=scales, doubt=doubt, is_withheld=is_withheld)
    if is_linear and not is_ours:
        doubt = f"{_listed(tuple(beside))} beside it is no part of {weight.convention}'s weights"
        return replace(weight, doubt=f"{doubt}, and is not applied")
    return weight


def _passed_through(weight: Entry, scales: list[Entry], stated: Stated) -> Entry:
    names, last = tuple(scale.name for scale in scales), leaf(weight.name)
    if not scales:
        if not _holds_codes(weight):
            return weight
        doubt = f"it is {weight.kind} and may be packed codes, but no scale is beside it{_RAW}"
        is_foreign = bool(_SAYS_PACKED.search(last)) or (last == "weight" and bool(stated.fields))
        is_withheld = is_foreign and last == "weight"
        return replace(weight, doubt=doubt, is_foreign=is_foreign, is_withheld=is_withheld)
    if not _is_quantized(weight):
        doubt = f"{_listed(names)} beside it may be a scale, and is not applied"
        is_foreign = any("weight" in leaf(name) for name in names)
        return replace(weight, unapplied=names, doubt=doubt, is_foreign=is_foreign)
    weight = replace(weight, unapplied=names, is_foreign=True)
    says_packed = bool(_SAYS_PACKED.search(last))
    if _has_a_value_each(weight, scales, stated) or (says_packed and stated.fields):
        return weight
    doubt = f"it is {weight.kind} with {_listed(names)}, in a format that is not read here{_RAW}"
    return replace(weight, doubt=doubt, is_withheld=not says_packed)


def _with_strangers(weight: Entry, others: list[str]) -> Entry:
    """Whatever lies beside 8-bit floats or codes may be their scale, under a name unknown here."""
    if not others or leaf(weight.name) != "weight" or not _is_quantized(weight):
        return weight
    doubt = f"{_listed(tuple(others))} beside it may be a scale, and is not applied"
    is_explained = weight.doubt and weight.unapplied
    return replace(weight, doubt=f"{weight.doubt}; {doubt}" if is_explained else doubt)


def _has_a_value_each(weight: Entry, scales: list[Entry], stated: Stated) -> bool:
    """FP8 and int8 layers do. Bytes with a scale for each group may hold two codes each."""
    if not all(_OF_A_KNOWN_LAYER.search(scale.name) for scale in scales):
        return False
    by_line = all(scale.size in (1, prod(weight.shape[:-1])) for scale in scales)
    is_never_packed = stated.method == compressed_tensors.NAME
    return _is_fp8(weight) or (weight.kind == "int8" and (by_line or is_never_packed))


def _listed(names: tuple[str, ...]) -> str:
    return " and ".join(map(repr, names))
