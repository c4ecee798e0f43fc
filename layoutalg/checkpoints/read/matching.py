"""Sorts a checkpoint's tensors into quantized weights and plain arrays."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache

from layoutalg.checkpoints import conventions
from layoutalg.checkpoints.config.quantization import Quantization
from layoutalg.checkpoints.conventions import forms, native, torchao
from layoutalg.checkpoints.conventions.forms import UNMARKED, Form, find_weights
from layoutalg.checkpoints.files.stored import Entry, File, Stored
from layoutalg.checkpoints.read import eight_bit
from layoutalg.errors import CheckpointError

SIGNATURE = "layoutalg.convention"
"""The header's key under which `save` says which of the look-alikes it wrote."""

_WEIGHT = re.compile(r"(weight|proj)[^.]*$")


def match_tensors(
    files: list[File], tensors: dict[str, Stored], quantization: Quantization, named: str | None
) -> dict[str, Entry]:
    """Make the entries. `named` is the convention to take wherever its names and types fit."""
    header = quantization.header
    weights = native.find_entries(files, tensors)
    left = _drop_claimed(tensors, weights)
    for readings in _list_readings(left, header):
        reading, problem = _choose_reading(readings, quantization, named or header.get(SIGNATURE))
        weights += [_make_entry(f, w, left, header, problem) for w, f in reading.weights.items()]
    left, claimed = _drop_claimed(left, weights), {entry.name for entry in weights}
    for form in conventions.FORMS:
        amiss = [
            forms.make_entry(form, weight, left)
            for weight in _find_incomplete(form, left)
            if weight not in claimed and not torchao.is_another_type(weight, header)
        ]
        weights += amiss
        left = _drop_claimed(left, amiss)
    weights += eight_bit.find_layers(left, quantization)

    decoders = {name: entry for file in files for name, entry in file.decoders.items()}
    left = _drop_claimed(left, weights)
    entries = {name: decoders.get(name) or Entry.for_array(part) for name, part in left.items()}
    for entry in weights:
        if entry.name in entries:
            raise CheckpointError(f"the checkpoint holds {entry.name!r} twice, in two forms")
        entries[entry.name] = entry
    return entries


def _drop_claimed(tensors: dict[str, Stored], weights: list[Entry]) -> dict[str, Stored]:
    taken = {part.name for entry in weights for part in entry.parts}
    return {name: part for name, part in tensors.items() if name not in taken} if taken else tensors


@dataclass
class _Reading:
    """Some weights, as one convention would read them."""

    form: Form
    """The first weight's form."""
    weights: dict[str, Form] = field(default_factory=dict)
    fits: int = 0
    """How many have the shapes that their form needs."""


def _list_readings(tensors: dict[str, Stored], header: dict[str, str]) -> list[list[_Reading]]:
    """Sort the weights into sets that the same conventions could have written."""
    by_type = defaultdict(list)
    for name, part in tensors.items():
        by_type[part.type_name].append(name)
    named = cache(lambda template, type_name: find_weights(template, by_type[type_name]))
    claims: dict[tuple[str, str], dict[str, tuple[Form, bool]]] = defaultdict(dict)
    for form in conventions.FORMS:
        # An FP8 or an integer layer may have the same names, so the types count too.
        scaled = set(named(form.scales, form.scale_type))
        codes_named = named(form.codes, form.codes_type) if scaled else []
        for weight in filter(scaled.__contains__, codes_named):
            codes, scales = (tensors[name] for name in form.names(weight)[:2])
            fits = forms.fits(form, codes, scales)
            if (fits or not form.must_fit) and not torchao.is_another_type(weight, header):
                rivals = claims[weight, codes.name]
                if fits or form.convention not in rivals:
                    rivals[form.convention] = form, fits
    sets: dict[tuple[str, ...], dict[str, _Reading]] = defaultdict(dict)
    for (weight, _), rivals in claims.items():
        readings = sets[tuple(rivals)]
        for name, (form, fits) in rivals.items():
            reading = readings.get(name) or readings.setdefault(name, _Reading(form))
            reading.weights[weight] = form
            reading.fits += int(fits)
    return [list(readings.values()) for readings in sets.values()]


def _choose_reading(
    readings: list[_Reading], quantization: Quantization, named: str | None
) -> tuple[_Reading, str | None]:
    """Take the named reading, or else the only one that the shapes and the evidence allow.

    If there is no such reading, the second result is the problem.
    """
    for reading in readings:
        if reading.form.convention == named:
            return reading, None
    most = max(reading.fits for reading in readings)
    if most == 0 or len(readings) == 1:
        return readings[0], None
    evidence = {reading.form: reading.form.evidence(quantization) for reading in readings}
    fitting = [reading for reading in readings if reading.fits == most]
    strongest = max(evidence[reading.form] for reading in fitting)
    best = [reading for reading in fitting if evidence[reading.form] == strongest]
    if strongest == UNMARKED and any(evidence.values()):
        marked = max(evidence, key=evidence.__getitem__).convention
        cause = f"the file is marked as {marked}, whose shapes it does not have"
    elif len({(r.form.code_order, r.form.scale_orders, r.form.divides) for r in best}) == 1:
        return best[0], None
    else:
        cause = "the file does not record the order of its codes and scales"
    names = " or ".join(sorted(repr(reading.form.convention) for reading in best))
    return best[0], f"{cause}; name the convention {names}, with convention= or --from"


def _make_entry(
    form: Form, weight: str, tensors: dict[str, Stored], header: dict[str, str], problem: str | None
) -> Entry:
    entry = forms.make_entry(form, weight, tensors)
    if len(entry.parts) < 3 and torchao.has_a_tensor_scale(weight, header):
        problem = entry.problem or f"its tensor {form.names(weight)[-1]!r} is missing"
    return Entry.for_damage(weight, entry.parts, form.convention, problem) if problem else entry


def _find_incomplete(form: Form, tensors: dict[str, Stored]) -> list[str]:
    """Find the weights of which a tensor is left over that has one of the form's telling names."""
    if form.must_fit or form.codes == form.scales:
        return []
    found = find_weights(form.tensor_scale, tensors) if form.tensor_scale else []
    if form.codes != "{module}{weight}":
        typed = (name for name, part in tensors.items() if part.type_name == form.codes_type)
        found += find_weights(form.codes, typed)

    def is_a_weight(weight: str) -> bool:
        """`input_global_scale`, or a user's `mask_packed`, has such a name by chance."""
        names = form.names(weight)
        return bool(_WEIGHT.search(weight)) or {names[0], names[-1]} <= tensors.keys()

    return [weight for weight in dict.fromkeys(found) if is_a_weight(weight)]
