"""Sorts a checkpoint's tensors into quantized weights and plain arrays."""

import re
from collections import defaultdict
from collections.abc import Iterator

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
    left, entries = dict(tensors), dict[str, Entry]()

    def claim(found: list[Entry]) -> None:
        for entry in found:
            if entries.setdefault(entry.name, entry) is not entry:
                raise CheckpointError(f"the checkpoint holds {entry.name!r} twice, in two forms")
            for part in entry.parts:
                left.pop(part.name, None)

    claim(native.find_entries(files, tensors))
    for readings in _list_readings(left, quantization.header):
        claim(_choose_reading(readings, quantization, named))
    for form in FORMS:
        amiss = (name for name in _find_incomplete(form, left) if name not in entries)
        claim([e for name in amiss if (e := _make_entry(form, name, left, quantization.header))])
    claim(list(eight_bit.find_layers(left, quantization)))
    decoders = {name: entry for file in files for name, entry in file.decoders.items()}
    claim(
        [decoders.get(n) or Entry(n, p.type_name, p.shape, (p,), p.array) for n, p in left.items()]
    )
    return entries


Readings = dict[str, list[tuple[Form, Entry]]]
"""Some weights, as each of several conventions would read them."""


def _list_readings(tensors: dict[str, Stored], header: dict[str, str]) -> list[Readings]:
    """Sort the weights into sets that the same conventions could have written."""
    by_type = defaultdict(list)
    for name, part in tensors.items():
        by_type[part.type_name].append(name)
    claims: dict[tuple[str, str], dict[str, tuple[Form, Entry]]] = defaultdict(dict)
    for form in FORMS:
        for weight in find_weights(form.scales, by_type[form.scale_type]):
            # An FP8 or an integer layer may have the same names, so the types count too.
            codes = tensors.get(form.name_parts(weight)[0])
            if codes and codes.type_name == form.codes_type:
                entry, rivals = (
                    _make_entry(form, weight, tensors, header),
                    claims[weight, codes.name],
                )
                if entry and not (entry.problem and (form.must_fit or form.convention in rivals)):
                    rivals[form.convention] = form, entry
    sets: dict[tuple[str, ...], Readings] = defaultdict(lambda: defaultdict(list))
    for rivals in claims.values():
        for convention, reading in rivals.items():
            sets[tuple(rivals)][convention].append(reading)
    return list(sets.values())


def _choose_reading(
    readings: Readings, quantization: Quantization, named: str | None
) -> list[Entry]:
    """Take the named reading, or else the only one that the shapes and the marks allow."""
    entries = {name: [entry for _, entry in reading] for name, reading in readings.items()}
    if named is not None and named in entries:
        return entries[named]
    faults = {name: sum(entry.is_damaged for entry in each) for name, each in entries.items()}
    fitting = [name for name in faults if faults[name] == min(faults.values())]
    marked = sorted(quantization.list_marks() & readings.keys())
    best = [name for name in fitting if name in marked] or fitting
    if "modelopt" in best and marked and not quantization.may_be_swizzled:
        best = [name for name in best if name != "modelopt-swizzled"]
    forms = [readings[name][0][0] for name in best]
    if marked and best[0] not in marked:
        cause = f"the file is marked as {marked[0]}, whose shapes it does not have"
    elif len({(form.code_order, form.scale_orders, form.divides) for form in forms}) > 1:
        cause = "the file does not record the order of its codes and scales"
    else:
        return entries[best[0]]
    names = " or ".join(sorted(map(repr, best)))
    problem = f"{cause}; name the convention {names}, with convention= or --from"
    return [e._replace(problem=e.problem or problem, is_damaged=True) for e in entries[best[0]]]


def _make_entry(
    form: Form, weight: str, tensors: dict[str, Stored], header: dict[str, str]
) -> Entry | None:
    """torchao's header shows its integer and 6-bit types, and whether a tensor scale belongs."""
    said, entry = header.get(weight, ""), form.make_entry(weight, tensors)
    if not (names := re.search(r'"_tensor_data_names":[^\]]*', said)):
        return entry
    if '"NVFP4Tensor"' not in said and not ('"MXTensor"' in said and "e2m1" in said):
        return None
    if "per_tensor_scale" in names[0] and not (entry.problem or entry.parts[2:]):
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
