"""Sorts a checkpoint's tensors into quantized weights and those that pass through."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from layoutalg.checkpoints import conventions, forms, leftovers
from layoutalg.checkpoints.conventions import native, torchao
from layoutalg.checkpoints.forms import UNMARKED, Form, weight_named
from layoutalg.checkpoints.stated import Stated
from layoutalg.checkpoints.stored import Entry, File, Stored
from layoutalg.errors import CheckpointError

SIGNATURE = "layoutalg.convention"
"""The header's key under which `save` says which of the look-alikes it wrote."""

_WEIGHT = re.compile(r"(weight|proj)[^.]*(\.scales)?$")


class Grouped(NamedTuple):
    entries: dict[str, Entry]
    """By name. Weights that cannot be read are among them, each with its problem."""
    assumptions: list[str]


def grouped(files: list[File], stated: Stated, named: str | None) -> Grouped:
    """`named` is the convention to take wherever the tensors have its names and types."""
    tensors = merged(files)
    weights = [entry for file in files for entry in native.entries(file)]
    left, assumptions = _without(tensors, weights), []
    for readings in _readings(left, stated):
        chosen, assumption = _chosen(readings, stated, named or stated.header.get(SIGNATURE))
        weights += chosen
        assumptions += assumption
    left = _without(left, weights)
    for form in conventions.FORMS:
        amiss = [
            forms.entry(form, weight, left)
            for weight in _with_a_part_amiss(form, left)
            if not torchao.is_another_type(weight, stated.header)
        ]
        weights += amiss
        left = _without(left, amiss)

    entries = {name: Entry.passed_through(part) for name, part in left.items()}
    for entry in weights:
        if entry.name in entries:
            raise CheckpointError(f"the checkpoint holds {entry.name!r} twice, in two forms")
        entries[entry.name] = entry
    return Grouped(leftovers.accounted(entries, stated), assumptions)


def merged(files: list[File]) -> dict[str, Stored]:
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


class _Reading(NamedTuple):
    """Some weights, as one convention would read them."""

    form: Form
    entries: list[Entry]

    @property
    def fits(self) -> int:
        return sum(entry.problem is None for entry in self.entries)


def _readings(tensors: dict[str, Stored], stated: Stated) -> list[list[_Reading]]:
    """The weights, in sets that the same conventions could have written."""
    claims: dict[tuple[str, str], dict[str, tuple[Form, Entry]]] = defaultdict(dict)
    for form in conventions.FORMS:
        for entry in _claimed(form, tensors, stated):
            rivals = claims[entry.name, entry.parts[0].name]
            if form.convention not in rivals or not entry.problem:
                rivals[form.convention] = form, entry
    sets: dict[tuple[str, ...], dict[str, _Reading]] = defaultdict(dict)
    for rivals in claims.values():
        for name, (form, entry) in rivals.items():
            sets[tuple(rivals)].setdefault(name, _Reading(form, [])).entries.append(entry)
    return [list(readings.values()) for readings in sets.values()]


def _claimed(form: Form, tensors: dict[str, Stored], stated: Stated) -> Iterator[Entry]:
    """An FP8 or an integer layer may have the same names, so the types count too."""
    for weight in _named(form.codes, form.codes_type, tensors):
        _, scales, *factor = form.names(weight)
        if scales not in tensors or tensors[scales].type_name != form.scale_type:
            continue
        if torchao.is_another_type(weight, stated.header):
            continue
        entry = forms.entry(form, weight, tensors)
        is_gone = factor and factor[0] not in tensors
        if is_gone and torchao.has_a_tensor_scale(weight, stated.header):
            problem = f"its tensor {factor[0]!r} is missing"
            entry = Entry.broken(weight, entry.parts, form.convention, problem)
        if not (form.must_fit and entry.problem):
            yield entry


def _chosen(
    readings: list[_Reading], stated: Stated, named: str | None
) -> tuple[list[Entry], list[str]]:
    """The reading that the user names, or else that the shapes allow and the evidence favours."""
    first = readings[0]
    for reading in readings:
        if reading.form.convention == named:
            return reading.entries, []
    most = max(reading.fits for reading in readings)
    if most == 0 or len(readings) == 1:
        return first.entries, []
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
        return best[0].entries, []
    elif strongest == UNMARKED and best[0] is first:
        return first.entries, [
            f"nothing says which tool wrote {first.entries[0].name!r}, so it is read as "
            f"{first.form.convention}, which is wrong if another did; {_how_to_name(names)}"
        ]
    else:
        cause = "the file does not record the order of its codes and scales"
    problem = f"{cause}; {_how_to_name(names)}"
    return [Entry.broken(e.name, e.parts, " or ".join(names), problem) for e in first.entries], []


def _how_to_name(choices: list[str]) -> str:
    return f"name the convention {' or '.join(map(repr, choices))}, with convention= or --from"


def _named(template: str, type_name: str | None, tensors: dict[str, Stored]) -> Iterator[str]:
    """The weights that have a tensor of this name and type."""
    for name, part in tensors.items():
        if type_name in (None, part.type_name) and (weight := weight_named(template, name)):
            yield weight


def _with_a_part_amiss(form: Form, tensors: dict[str, Stored]) -> list[str]:
    """The weights of which a tensor is left over that has one of the form's telling names."""
    if form.must_fit or form.codes == form.scales:
        return []
    found = list(_named(form.tensor_scale, None, tensors)) if form.tensor_scale else []
    if form.codes != "{module}{weight}":
        found += _named(form.codes, form.codes_type, tensors)

    def is_a_weight(names: tuple[str, ...]) -> bool:
        """`input_global_scale`, or a user's `mask_packed`, has such a name by chance."""
        return bool(_WEIGHT.search(names[-1])) or {names[0], names[-1]} <= tensors.keys()

    return [weight for weight in dict.fromkeys(found) if is_a_weight(form.names(weight))]
