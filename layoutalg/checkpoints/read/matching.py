"""Sorts a checkpoint's tensors into quantized weights and plain arrays."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from layoutalg.checkpoints.config.quantization import Quantization
from layoutalg.checkpoints.conventions import FORMS, native
from layoutalg.checkpoints.files.stored import Entry, File, Stored
from layoutalg.checkpoints.forms import Form, find_weights
from layoutalg.checkpoints.read import eight_bit
from layoutalg.errors import CheckpointError


def match_tensors(
    files: list[File], tensors: dict[str, Stored], quantization: Quantization, named: str | None
) -> dict[str, Entry]:
    """Make the entries. `named` is the convention to take wherever its names and types fit."""
    left, entries, header = dict(tensors), dict[str, Entry](), quantization.header

    def claim(found: list[Entry]) -> None:
        for entry in found:
            if entries.setdefault(entry.name, entry) is not entry:
                raise CheckpointError(f"the checkpoint holds {entry.name!r} twice, in two forms")
            for part in entry.parts:
                left.pop(part.name, None)

    claim(native.find_entries(files, tensors))
    for readings in _list_readings(left, header):
        convention, problem = _choose_reading(readings, quantization, named)
        found = [_make_entry(form, name, left, header) for name, form, _ in readings[convention]]
        if problem:
            found = [Entry.for_damage(e.name, e.parts, e.problem or problem) for e in found]
        claim(found)
    for form in FORMS:
        amiss = [name for name in _find_incomplete(form, left) if name not in entries]
        claim([form.make_entry(n, left) for n in amiss if not _is_another_type(n, header)])
    claim(list(eight_bit.find_layers(left, quantization)))
    decoders = {name: entry for file in files for name, entry in file.decoders.items()}
    claim(
        [decoders.get(n) or Entry(n, p.type_name, p.shape, (p,), p.array) for n, p in left.items()]
    )
    return entries


class _Reading(NamedTuple):
    """A weight, as one convention would read it."""

    weight: str
    form: Form
    fits: bool


def _list_readings(
    tensors: dict[str, Stored], header: dict[str, str]
) -> list[dict[str, list[_Reading]]]:
    """Sort the weights into sets that the same conventions could have written."""
    by_type = defaultdict(list)
    for name, part in tensors.items():
        by_type[part.type_name].append(name)
    claims: dict[tuple[str, str], dict[str, _Reading]] = defaultdict(dict)
    for form in FORMS:
        for weight in find_weights(form.scales, by_type[form.scale_type]):
            # An FP8 or an integer layer may have the same names, so the types count too.
            codes, scales, *_ = map(tensors.get, form.name_parts(weight))
            if codes and scales and codes.type_name == form.codes_type:
                fits, rivals = form.fits(codes, scales), claims[weight, codes.name]
                is_damage = not (form.must_fit or form.convention in rivals)
                if (fits or is_damage) and not _is_another_type(weight, header):
                    rivals[form.convention] = _Reading(weight, form, fits)
    sets: dict[tuple[str, ...], dict[str, list[_Reading]]] = defaultdict(lambda: defaultdict(list))
    for rivals in claims.values():
        for convention, reading in rivals.items():
            sets[tuple(rivals)][convention].append(reading)
    return list(sets.values())


def _choose_reading(
    readings: dict[str, list[_Reading]], quantization: Quantization, named: str | None
) -> tuple[str, str | None]:
    """Take the named convention, or else the only one that the shapes and the marks allow.

    If there is no such convention, the second result is the problem.
    """
    if named is not None and named in readings:
        return named, None
    counts = {name: sum(reading.fits for reading in each) for name, each in readings.items()}
    fitting = [name for name in counts if counts[name] == max(counts.values())]
    marked = sorted(quantization.list_marks() & readings.keys())
    best = [name for name in fitting if name in marked] or fitting
    if "modelopt" in best and marked and not quantization.may_be_swizzled:
        best = [name for name in best if name != "modelopt-swizzled"]
    forms = [readings[name][0].form for name in best]
    if marked and best[0] not in marked:
        cause = f"the file is marked as {marked[0]}, whose shapes it does not have"
    elif len({(form.code_order, form.scale_orders, form.divides) for form in forms}) > 1:
        cause = "the file does not record the order of its codes and scales"
    else:
        return best[0], None
    names = " or ".join(sorted(map(repr, best)))
    return best[0], f"{cause}; name the convention {names}, with convention= or --from"


def _is_another_type(weight: str, header: dict[str, str]) -> bool:
    """torchao gives its integer and 6-bit tensors the same names, and their types in the header."""
    said = header.get(weight, "")
    is_fp4 = '"NVFP4Tensor"' in said or ('"MXTensor"' in said and "e2m1" in said)
    return '"_tensor_data_names"' in said and not is_fp4


def _make_entry(
    form: Form, weight: str, tensors: dict[str, Stored], header: dict[str, str]
) -> Entry:
    """torchao's tensor scale is optional, so only its header shows that one has been lost."""
    entry, said = form.make_entry(weight, tensors), header.get(weight, "")
    if len(entry.parts) == 2 and re.search(r'"_tensor_data_names":[^\]]*per_tensor_scale', said):
        problem = f"its tensor {form.name_parts(weight)[-1]!r} is missing"
        return Entry.for_damage(weight, entry.parts, problem)
    return entry


def _find_incomplete(form: Form, tensors: dict[str, Stored]) -> Iterator[str]:
    """Find the weights of which a tensor is left over that has one of the form's telling names."""
    if form.must_fit or form.codes == form.scales:
        return
    found = find_weights(form.tensor_scale, tensors) if form.tensor_scale else []
    if form.codes != "{module}{weight}":
        typed = (name for name, part in tensors.items() if part.type_name == form.codes_type)
        found += find_weights(form.codes, typed)
    for weight in dict.fromkeys(found):
        # `input_global_scale`, or a user's `mask_packed`, has such a name by chance.
        codes, *_, last = form.name_parts(weight)
        if re.search(r"(weight|proj)[^.]*$", weight) or {codes, last} <= tensors.keys():
            yield weight
