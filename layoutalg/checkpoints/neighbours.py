"""Which weight a tensor lies beside, and whether it is named as a scale. Both go by names alone."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import cached_property, lru_cache
from itertools import product
from typing import NamedTuple

_SCALE = re.compile(
    "scal(e|ing)|amax|absmax|zero|g_idx|quant_(map|state)|biases|exponent|codebook|rotation|"
    r"hadamard|smooth|lora_(down|up)$|svdquant|(^|[_.])(g?s|sf|scb|zp|exps?|mins?|perm)\d?($|[_.])|"
    r"weight[_.]?(factor|mul|step|delta|offset|max|inv|div|alpha|e8m0)",
    re.IGNORECASE,
)
_NOUN = "[wqg]?scales?|scaling|amax|absmax|zeros|zero_points?|exponents?|quant_state|sf|gs|alphas?"
_QUALIFIER = (
    r"weights?|w|input|output|act|activation|global|block|group|channel|tensor|per|pre|inv|"
    r"factors?|quant|quantization|smooth|(nv|mx)?fp[48]|e8m0"
)
_PHRASE = re.compile(
    rf"(?<![^\W_])(({_QUALIFIER})[\W_]+){{0,3}}(?P<noun>{_NOUN})"
    rf"(_({_QUALIFIER}|2)){{0,3}}(?![^\W_])",
    re.IGNORECASE,
)
"""Words that can only be a scale's. They are looked for anywhere in a name, so they are few."""
_WORD = re.compile(r"[^\W_]+")


class Place(NamedTuple):
    owners: list[str]
    """The weights that a tensor lies beside."""
    rest: str
    """Its name, without their module's."""
    is_loose: bool = False
    """Whether a float model may well name a parameter of its own so."""


@lru_cache(maxsize=1024)  # a model repeats a few names in each layer
def is_a_scale(name_in_module: str) -> bool:
    return bool(_SCALE.search(name_in_module))


def is_filed_as_a_scale(name: str) -> bool:
    """As `scales.up` is."""
    phrase = _PHRASE.match(name)
    return bool(phrase and is_a_scale(phrase[0]) and name[phrase.end() :].startswith((".", "/")))


def leaf(name: str) -> str:
    return name.rpartition(".")[2]


class Weights:
    """The names of a checkpoint's weights."""

    def __init__(self, names: Collection[str], quantized: set[str]) -> None:
        self._names, self._quantized = names, quantized
        self._mains = defaultdict(list)
        for name in names:
            if leaf(name) == "weight" or name in quantized:
                self._mains[name.removesuffix(leaf(name))].append(name)

    def place_of(self, name: str) -> Place:
        place = self._after_its_weight(name)
        return place if place.owners else self._within_its_weight(name) or place

    def _after_its_weight(self, name: str) -> Place:
        """`up_proj_scale` and `weight.absmax` begin with their weight's name.

        `scales` and `weight_quantizer._amax` belong to whatever their module holds.
        `up.quant.scale` and `up_scale` belong to `up.weight`, but loosely unless that is quantized
        or they say so.
        """
        for cut in _cuts(name):
            if name[:cut] in self._names:
                rest = name[name.rfind(".", 0, cut) + 1 :]
                if name[cut] == "." or "." not in rest:
                    return Place([name[:cut]], rest)
        nested = re.search(r"[^.]*quantizer\.[^.]*$", name) if "quantizer" in name else None
        rest = nested[0] if nested else leaf(name)
        module = name.removesuffix(rest)
        if module and is_a_scale(rest) and module in self._mains:
            return Place([owner for owner in self._mains[module] if owner != name], rest)
        if f"{module}weight" in self._names and rest != "weight":
            return Place([f"{module}weight"], rest)
        for cut in _cuts(name):
            owner, end = f"{name[:cut]}.weight", name[cut + 1 :]
            is_within = name[cut] == "." or "." not in end
            if owner != name and owner in self._names and is_within:
                is_likely = owner in self._quantized or re.search(r"weight[_.].|quant", end)
                owners = [owner] * (is_a_scale(end) and "norm" not in end)
                return Place(owners, end if name[cut] == "." else rest, not is_likely)
        return Place([], rest)

    def _within_its_weight(self, name: str) -> Place | None:
        """`scales.h.up`, `h.scales.up.weight` and `h.scale_up` are `h.up` with a scale's words."""
        for start, end, is_plain in _scale_words(name):
            owner = self._by_words.get((*_words(name[:start]), *_words(name[end:])))
            if owner and owner != name:
                is_likely = owner in self._quantized or is_filed_as_a_scale(name)
                # `scale_head.weight` may be a layer, and `head.weight` another.
                is_a_layer = leaf(name) == "weight" and (not is_plain or name[end : end + 1] == "_")
                return Place([owner], name[start:end], is_a_layer or not is_likely)
        return None

    @cached_property
    def _by_words(self) -> dict[tuple[str, ...], str]:
        """Each weight, by the words of its name and of its module's, whatever lies between them."""
        modules = {_words(n.removesuffix(".weight")): n for n in self._names}
        return modules | {_words(name): name for name in self._names}


def _scale_words(name: str) -> Iterator[tuple[int, int, bool]]:
    """Where they may start and end, and whether they can mean nothing else."""
    if not any(map(_may_hold_scale_words, name.split("."))):
        return
    for phrase in _PHRASE.finditer(name):
        # `block` in `block.scales.up`, or `output` in `scale_output`, may be the module's.
        starts, ends = zip(phrase.span(), phrase.span("noun"), strict=True)
        yield from ((start, end, True) for start, end in product(starts, ends))
    for part in re.finditer("[^./:]+", name):
        if is_a_scale(part[0]) and "norm" not in part[0] and part.end() < len(name):
            yield from ((start, part.end(), False) for start in (part.start(), 0))


@lru_cache(maxsize=1024)
def _may_hold_scale_words(part: str) -> bool:
    return bool(_SCALE.search(part) or _PHRASE.search(part))


def _words(name: str) -> tuple[str, ...]:
    return tuple(_WORD.findall(name))


def _cuts(name: str) -> Iterator[int]:
    """The places of its dots and underscores, from the last."""
    cut = len(name)
    while (cut := max(name.rfind("_", 0, cut), name.rfind(".", 0, cut))) > 0:
        yield cut
