"""Sorts a checkpoint's tensors into quantized weights and those that pass through."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from layoutalg.checkpoints import conventions, forms
from layoutalg.checkpoints.conventions import native, torchao
from layoutalg.checkpoints.forms import UNMARKED, Form, weights_named
from layoutalg.checkpoints.stated import Stated
from layoutalg.checkpoints.stored import Entry, File, Stored
from layoutalg.errors import CheckpointError

SIGNATURE = "layoutalg.convention"
"""The header's key under which `save` says which of the look-alikes it wrote."""

_WEIGHT = re.compile(r"(weight|proj)[^.]*$")


class Grouped(NamedTuple):
    entries: dict[str, Entry]
    """By name. Weights that cannot be read are among them, each with its problem."""
    assumptions: list[str]


def grouped(
    files: list[File], tensors: dict[str, Stored], stated: Stated, named: str | None
) -> Grouped:
    """`named` is the convention to take wherever the tensors have its names and types."""
    weights = [entry for file in files for entry in native.entries(file)]
    left, assumptions = _without(tensors, weights), []
    for readings in _readings(left, stated):
        choice = _chosen(readings, stated, named or stated.header.get(SIGNATURE))
        found = [_entry(form, w, left, stated) for w, form in choice.reading.weights.items()]
        if problem := choice.problem:
            found = [Entry.broken(e.name, e.parts, e.convention or "", problem) for e in found]
        weights += found
        assumptions += [choice.assumption] if choice.assumption else []
    left, claimed = _without(left, weights), {entry.name for entry in weights}
    for form in conventions.FORMS:
        amiss = [
            forms.entry(form, weight, left)
            for weight in _with_a_part_amiss(form, left)
            if weight not in claimed and not torchao.is_another_type(weight, stated.header)
        ]
        weights += amiss
        left = _without(left, amiss)

    entries = {name: Entry.passed_through(part) for name, part in left.items()}
    for entry in weights:
        if entry.name in entries:
            raise CheckpointError(f"the checkpoint holds {entry.name!r} twice, in two forms")
        entries[entry.name] = entry
    return Grouped(entries, assumptions)


def merged(files: list[File], prefix: str) -> dict[str, Stored]:
    """`prefix` and a file's name make its path, as the user would give it."""
    tensors: dict[str, Stored] = {}
    for file in files:
        if twice := tensors.keys() & file.tensors.keys():
            other = next(f for f in files if min(twice) in f.tensors)
            raise CheckpointError(
                f"{min(twice)!r} is in both {other.path.name!r} and {file.path.name!r}; "
                f"name the one file to open, as in {prefix + other.path.name!r}"
            )
        tensors |= file.tensors
    return tensors


def _without(tensors: dict[str, Stored], weights: list[Entry]) -> dict[str, Stored]:
    taken = {part.name for entry in weights for part in entry.parts}
    return {name: part for name, part in tensors.items() if name not in taken} if taken else tensors


@dataclass
class _Reading:
    """Some weights, as one convention would read them."""

    form: Form
    """That of the first weight."""
    weights: dict[str, Form] = field(default_factory=dict)
    fits: int = 0
    """How many have the shapes that their form needs."""


class _Choice(NamedTuple):
    reading: _Reading
    assumption: str | None = None
    problem: str | None = None


def _readings(tensors: dict[str, Stored], stated: Stated) -> list[list[_Reading]]:
    """The weights, in sets that the same conventions could have written."""
    by_type = defaultdict(list)
    for name, part in tensors.items():
        by_type[part.type_name].append(name)
    named = cache(lambda template, type_name: weights_named(template, by_type[type_name]))
    claims: dict[tuple[str, str], dict[str, tuple[Form, bool]]] = defaultdict(dict)
    for form in conventions.FORMS:
        # An FP8 or an integer layer may have the same names, so the types count too.
        scaled = set(named(form.scales, form.scale_type))
        codes_named = named(form.codes, form.codes_type) if scaled else []
        for weight in filter(scaled.__contains__, codes_named):
            codes, scales = (tensors[name] for name in form.names(weight)[:2])
            fits = forms.fits(form, codes, scales)
            if (fits or not form.must_fit) and not torchao.is_another_type(weight, stated.header):
                rivals = claims[weight, codes.name]
                if fits or form.convention not in rivals:
                    rivals[form.convention] = form, fits
    sets: dict[tuple[str, ...], dict[str, _Reading]] = defaultdict(dict)
    for (weight, _), rivals in claims.items():
        readings = sets[tuple(rivals)]
        for name, (form, fits) in rivals.items():
            reading = readings.get(name) or readings.setdefault(name, _Reading(form))
            reading.weights[weight] = form
            reading.fits += fits
    return [list(readings.values()) for readings in sets.values()]


def _entry(form: Form, weight: str, tensors: dict[str, Stored], stated: Stated) -> Entry:
    entry = forms.entry(form, weight, tensors)
    if len(entry.parts) < 3 and torchao.has_a_tensor_scale(weight, stated.header):
        problem = entry.problem or f"its tensor {form.names(weight)[-1]!r} is missing"
        return Entry.broken(weight, entry.parts, form.convention, problem)
    return entry


def _chosen(readings: list[_Reading], stated: Stated, named: str | None) -> _Choice:
    """The reading that the user names, or else that the shapes allow and the evidence favours."""
    first = readings[0]
    for reading in readings:
        if reading.form.convention == named:
            return _Choice(reading)
    most = max(reading.fits for reading in readings)
    if most == 0 or len(readings) == 1:
        return _Choice(first)
    evidence = {reading.form: reading.form.evidence(stated) for reading in readings}
    fitting = [reading for reading in readings if reading.fits == most]
    strongest = max(evidence[reading.form] for reading in fitting)
    best = [reading for reading in fitting if evidence[reading.form] == strongest]
    are_alike = len({(r.form.code_order, r.form.scale_orders, r.form.divides) for r in best}) == 1
    names = sorted(reading.form.convention for reading in best)
    if strongest == UNMARKED and any(evidence.values()):
        marked = max(evidence, key=evidence.__getitem__).convention
        cause = f"the file is marked as {marked}, whose shapes it does not have"
    elif are_alike:
        return _Choice(best[0])
    elif strongest == UNMARKED and best[0] is first:
        return _Choice(
            first,
            assumption=f"nothing says which tool wrote {min(first.weights)!r}, so it is read as "
            f"{first.form.convention}, which is wrong if another did; {_how_to_name(names)}",
        )
    else:
        cause = "the file does not record the order of its codes and scales"
    return _Choice(best[0], problem=f"{cause}; {_how_to_name(names)}")


def _how_to_name(choices: list[str]) -> str:
    return f"name the convention {' or '.join(map(repr, choices))}, with convention= or --from"


def _with_a_part_amiss(form: Form, tensors: dict[str, Stored]) -> list[str]:
    """The weights of which a tensor is left over that has one of the form's telling names."""
    if form.must_fit or form.codes == form.scales:
        return []
    found = weights_named(form.tensor_scale, tensors) if form.tensor_scale else []
    if form.codes != "{module}{weight}":
        typed = (name for name, part in tensors.items() if part.type_name == form.codes_type)
        found += weights_named(form.codes, typed)

    def is_a_weight(weight: str) -> bool:
        """`input_global_scale`, or a user's `mask_packed`, has such a name by chance."""
        names = form.names(weight)
        return bool(_WEIGHT.search(weight)) or {names[0], names[-1]} <= tensors.keys()

    return [weight for weight in dict.fromkeys(found) if is_a_weight(weight)]
