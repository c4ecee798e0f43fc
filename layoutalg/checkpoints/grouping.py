"""Sorts a checkpoint's tensors into quantized weights and those that pass through."""

import re
from collections.abc import Iterator
from dataclasses import replace

from layoutalg.checkpoints import forms
from layoutalg.checkpoints.conventions import (
    comfy_kitchen,
    compressed_tensors,
    ggml,
    gpt_oss,
    modelopt,
    native,
    torchao,
)
from layoutalg.checkpoints.finding import parse_object
from layoutalg.checkpoints.forms import Form, weight_named
from layoutalg.checkpoints.stored import Entry, File, Stored
from layoutalg.errors import CheckpointError

_RECOGNISED = (
    *modelopt.FORMS,
    *compressed_tensors.FORMS,
    *torchao.FORMS,
    *gpt_oss.FORMS,
    *ggml.FORMS,
)
CONVENTIONS = (*dict.fromkeys(f.convention for f in _RECOGNISED), comfy_kitchen.NAME, native.NAME)

_WEIGHT = re.compile(r"(weight|proj)[^.]*(\.scales)?$")
_NOT_APPLIED = {
    "a pre-scale of the inputs (AWQ)": (
        "pre_quant_scale", "input_quantizer._pre_quant_scale", "_weight_act_pre_scale",
        "smooth_scale",
    ),
    "a low-rank factor (SVDQuant)": (
        "svdquant_lora_a", "svdquant_lora_b", "weight_quantizer._svdquant_lora_a",
        "weight_quantizer._svdquant_lora_b", "lora_down", "lora_up",
    ),
    "a zero point": ("weight_zero_point",),
    "a permutation of the blocks": ("weight_g_idx",),
}  # fmt: skip


def entries(files: list[File], convention: str | None) -> dict[str, Entry]:
    """By name. Weights that cannot be read are among them, each with its problem."""
    tensors = _merged(files)
    metadata = {key: value for file in files for key, value in file.metadata.items()}
    weights = [entry for file in files for entry in native.entries(file)]
    left = _without(tensors, weights)
    known: tuple[Form, ...] = _RECOGNISED
    if convention == comfy_kitchen.NAME or (
        convention is None and comfy_kitchen.is_marked(list(tensors), metadata)
    ):
        known = (*comfy_kitchen.FORMS, *(f for f in known if f is not modelopt.LINEAR))
    for claim in (_with_codes_and_scales, _with_a_part_amiss):
        for form in known:
            found = [
                _checked_by_metadata(forms.entry(form, weight, left), form, metadata)
                for weight in claim(form, left)
                if not _is_another_type(weight, metadata)
            ]
            weights += found
            left = _without(left, found)

    by_name = {name: Entry.passed_through(part) for name, part in left.items()}
    for entry in weights:
        if entry.name in by_name:
            raise CheckpointError(f"the checkpoint holds {entry.name!r} twice, in two forms")
        if convention not in (None, entry.convention):
            raise CheckpointError(
                f"{entry.name!r} is stored as {entry.convention} does it, not {convention}"
            )
        by_name[entry.name] = _unless_more_applies(entry, left)
    return by_name


def _merged(files: list[File]) -> dict[str, Stored]:
    tensors: dict[str, Stored] = {}
    for file in files:
        if twice := tensors.keys() & file.tensors.keys():
            other = next(f for f in files if min(twice) in f.tensors)
            raise CheckpointError(
                f"{min(twice)!r} is in both {other.path.name!r} and {file.path.name!r}; "
                "name the one file to open"
            )
        tensors |= file.tensors
    return tensors


def _without(tensors: dict[str, Stored], weights: list[Entry]) -> dict[str, Stored]:
    taken = {part.name for entry in weights for part in entry.parts}
    return {name: part for name, part in tensors.items() if name not in taken} if taken else tensors


def _named(template: str, type_name: str | None, tensors: dict[str, Stored]) -> Iterator[str]:
    """The weights that have a tensor of this name and type."""
    for name, part in tensors.items():
        if type_name in (None, part.type_name) and (weight := weight_named(template, name)):
            yield weight


def _with_codes_and_scales(form: Form, tensors: dict[str, Stored]) -> list[str]:
    """An FP8 or an integer layer has the same names, so the types count too."""
    scaled = set(_named(form.scales, form.scale_type, tensors))
    return (
        [w for w in _named(form.codes, form.codes_type, tensors) if w in scaled] if scaled else []
    )


def _with_a_part_amiss(form: Form, tensors: dict[str, Stored]) -> list[str]:
    """The weights of which a tensor is left over that has one of the form's telling names."""
    if form.codes == form.scales:
        return []
    found = list(_named(form.tensor_scale, None, tensors)) if form.tensor_scale else []
    if form.codes != "{module}{weight}":
        found += _named(form.codes, form.codes_type, tensors)

    def is_a_weight(names: tuple[str, ...]) -> bool:
        """`input_global_scale`, or a user's `mask_packed`, has such a name by chance."""
        return bool(_WEIGHT.search(names[-1])) or {names[0], names[-1]} <= tensors.keys()

    return [weight for weight in dict.fromkeys(found) if is_a_weight(form.names(weight))]


def _torchao_fields(weight: str, metadata: dict[str, str]) -> dict[str, object]:
    if '"_tensor_data_names"' not in metadata.get(weight, ""):
        return {}
    return parse_object(metadata[weight], f"the metadata of {weight!r}")


def _is_another_type(weight: str, metadata: dict[str, str]) -> bool:
    """torchao gives its integer and 6-bit tensors the same names."""
    kind = _torchao_fields(weight, metadata).get("_type", "NVFP4Tensor")
    return kind != "NVFP4Tensor" and (kind != "MXTensor" or "e2m1" not in metadata[weight])


def _checked_by_metadata(entry: Entry, form: Form, metadata: dict[str, str]) -> Entry:
    """torchao's tensor scale is optional, so only the metadata shows that one has gone."""
    listed = _torchao_fields(entry.name, metadata).get("_tensor_data_names")
    if "per_tensor_scale" in str(listed) and len(entry.parts) < 3 and not entry.problem:
        problem = f"its tensor {form.names(entry.name)[-1]!r} is missing"
        return Entry.broken(entry.name, entry.parts, form.convention, problem)
    return entry


def _unless_more_applies(entry: Entry, left: dict[str, Stored]) -> Entry:
    module = entry.name[: entry.name.rfind(".") + 1]
    for what, suffixes in _NOT_APPLIED.items():
        for name in (start + end for start in (module, f"{entry.name}_") for end in suffixes):
            if name in left:
                problem = f"{name!r} is {what}, which layoutalg cannot apply"
                broken = Entry.broken(entry.name, entry.parts, entry.convention or "", problem)
                return replace(broken, kind=entry.kind, shape=entry.shape)
    return entry
