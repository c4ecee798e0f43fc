"""Layouts over powers of two as linear maps on bits, where adding is XOR.

Such a map is a short list: what each bit of the flat index does to the offset. Composing and
inverting it is Gaussian elimination, at a cost that does not depend on the number of elements.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import reduce
from operator import or_, xor
from typing import NamedTuple

from layoutalg.addresses.links import Link, Swizzle
from layoutalg.layout import Layout, flat, merge_fragments


class Linear(NamedTuple):
    """The map from `i` to the XOR of `constant` and of `columns[j]` for each bit `j` set in `i`."""

    columns: tuple[int, ...]
    constant: int = 0

    def at(self, index: int) -> int:
        chosen = (column for j, column in enumerate(self.columns) if index >> j & 1)
        return reduce(xor, chosen, self.constant)

    @property
    def width(self) -> int:
        """The bits of the highest offset."""
        return reduce(or_, self.columns, self.constant).bit_length()

    @property
    def is_additive(self) -> bool:
        """Whether no two columns share a bit, so that XOR is a sum and no swizzle is needed."""
        return sum(self.columns) == reduce(or_, self.columns, 0)

    def left_inverse(self) -> Linear:
        """The map that undoes this one, which must be injective."""
        span = Span(self.columns)
        columns = tuple(span.reduce(1 << j)[1] for j in range(self.width))
        return Linear(columns, span.reduce(self.constant)[1])

    def right_inverse(self) -> Linear | None:
        """The map from offsets to indices, up to the first offset missed. None if 0 is missed."""
        span = Span(self.columns)
        (missed, first), columns = span.reduce(self.constant), list[int]()
        while not (found := span.reduce(1 << len(columns)))[0]:
            columns.append(found[1])
        return None if missed else Linear(tuple(columns), first)


class Span:
    """All the XORs of some columns, in echelon form."""

    def __init__(self, columns: Iterable[int]) -> None:
        self.basis: list[tuple[int, int]] = []
        """Each vector, highest first, with the index that gives it. No two share their top bit."""
        self.kernel: list[int] = []
        """A basis of the indices that give 0."""
        for j, column in enumerate(columns):
            rest, index = self.reduce(column)
            if rest:
                self.basis = sorted([*self.basis, (rest, index | 1 << j)], reverse=True)
            else:
                self.kernel.append(index | 1 << j)

    def reduce(self, value: int) -> tuple[int, int]:
        """The least XOR of `value` with some columns, and the index whose bits choose them."""
        index = 0
        for vector, gives in self.basis:
            if value ^ vector < value:
                value, index = value ^ vector, index ^ gives
        return value, index


def linear_of(strided: Layout, links: Sequence[Link]) -> Linear | None:
    """The layout as a map on bits, if every extent is a power of two and no sum carries."""
    if strided.size.bit_count() != 1:
        return None
    found = _linear_of_strides(strided, strided.size.bit_length() - 1)
    for link in links:
        if found is None:
            break
        if isinstance(link, Swizzle):
            found = Linear(tuple(map(link, found.columns)), link(found.constant))
        elif outer := _linear_of_strides(link, found.width):
            columns = tuple(outer.at(column) ^ outer.constant for column in found.columns)
            found = Linear(columns, outer.at(found.constant))
        else:
            return None
    return found


def _linear_of_strides(layout: Layout, bits: int) -> Linear | None:
    """A plain layout as a map on bits, for its flat indices under `2 ** bits`."""
    strides: list[int] = []
    for level, (extent, stride) in reversed(list(enumerate(merge_fragments(flat(layout))))):
        if level and extent.bit_count() != 1 and len(strides) + extent.bit_length() <= bits:
            return None
        strides += [stride << j for j in range((extent - 1).bit_length())]
    base, strides = layout.base, strides[:bits]
    found = Linear(tuple((base + stride) ^ base for stride in strides), base)
    return found if base + min([0, *strides]) >= 0 and found.is_additive else None
