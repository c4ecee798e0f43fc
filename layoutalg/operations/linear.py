"""Layouts over powers of two as linear maps on bits, where adding is XOR.

Such a map is a short list: what each bit of the flat index does to the offset. Composing and
inverting it is Gaussian elimination, at a cost that does not depend on the number of elements.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import reduce
from itertools import islice
from operator import or_, xor
from typing import NamedTuple

from layoutalg.layout import Layout, flat
from layoutalg.operations.composition import merged
from layoutalg.swizzle import AnyLayout, Link, Swizzle, linked, links_of

Flip = tuple[int, int]
"""A `(source, target)` pair of bits: the target is XORed with the source."""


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
        """Whether no two columns share a bit. Just then XOR is a sum, and no swizzle is needed."""
        return sum(self.columns) == reduce(or_, self.columns, 0)

    def left_inverse(self) -> Linear:
        """Of an injective map."""
        span = Span(self.columns)
        columns = tuple(span.reduced(1 << j)[1] for j in range(self.width))
        return Linear(columns, span.reduced(self.constant)[1])

    def right_inverse(self) -> Linear | None:
        """Up to the first offset that is missed, or None if that is 0."""
        span = Span(self.columns)
        (missed, first), columns = span.reduced(self.constant), list[int]()
        while not (found := span.reduced(1 << len(columns)))[0]:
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
            rest, index = self.reduced(column)
            if rest:
                self.basis = sorted([*self.basis, (rest, index | 1 << j)], reverse=True)
            else:
                self.kernel.append(index | 1 << j)

    def reduced(self, value: int) -> tuple[int, int]:
        """The least that the columns can make of a value, and the index that does it."""
        index = 0
        for vector, gives in self.basis:
            if value ^ vector < value:
                value, index = value ^ vector, index ^ gives
        return value, index


def linear_of(layout: AnyLayout) -> Linear | None:
    """The layout as a map on bits, if every extent is a power of two and no sum carries."""
    strided, links = links_of(layout)
    if strided.size.bit_count() != 1:
        return None
    found = _of_strides(strided, strided.size.bit_length() - 1)
    for link in links:
        if found is None:
            break
        if isinstance(link, Swizzle):
            found = Linear(tuple(map(link, found.columns)), link(found.constant))
        elif outer := _of_strides(link, found.width):
            columns = tuple(outer.at(column) ^ outer.constant for column in found.columns)
            found = Linear(columns, outer.at(found.constant))
        else:
            return None
    return found


def layout_of(linear: Linear, shape: Sequence[int], value_bits: int) -> AnyLayout:
    """The layout of this shape that is the map. It is plain if any plain layout is."""
    columns, base = list(linear.columns), linear.constant
    links: list[Link] = []
    if not linear.is_additive:
        (*columns, base), flips = _eliminated(linear)
        links += swizzles_of(reversed(flips), value_bits)
        if (spare := Linear(tuple(columns)).width - linear.width) > 0:
            links.append(Layout([[(1 << spare, 0), (1 << linear.width, 1)]]))
    fragments = ((2, (base ^ column) - base) for column in reversed(columns))
    dims = [merged(islice(fragments, extent.bit_length() - 1)) for extent in shape]
    return linked(Layout(dims, base=base), links, value_bits)


def swizzles_of(flips: Iterable[Flip], value_bits: int) -> list[Swizzle]:
    """Swizzles that make these flips in this order. Flips of neighbouring bits share one."""
    groups: list[list[Flip]] = []
    for source, target in flips:
        home = None
        for group in reversed(groups):
            if any(source == t or target == s for s, t in group):
                break  # the order of these two matters
            (first, low), (last, high) = min(group), max(group)
            if (source, target) in ((first - 1, low - 1), (last + 1, high + 1)):
                home = group
                break
        if home is None:
            groups.append(home := [])
        home.append((source, target))
    return [
        Swizzle(len(group), min(min(group)), group[0][0] - group[0][1], unit_bits=value_bits)
        for group in groups
    ]


def _of_strides(layout: Layout, bits: int) -> Linear | None:
    """On the indices under `2 ** bits` that the layout takes."""
    strides: list[int] = []
    for level, (extent, stride) in reversed(list(enumerate(merged(flat(layout))))):
        if level and extent.bit_count() != 1 and len(strides) + extent.bit_length() <= bits:
            return None
        strides += [stride << j for j in range((extent - 1).bit_length())]
    base, strides = layout.base, strides[:bits]
    found = Linear(tuple((base + stride) ^ base for stride in strides), base)
    return found if base + min([0, *strides]) >= 0 and found.is_additive else None


def _eliminated(linear: Linear) -> tuple[list[int], list[Flip]]:
    """Flips that leave each column one bit of its own, and what they make of columns and constant.

    A column that is an XOR of others gets a spare bit above the rest, which must then be dropped.
    """
    values, flips, taken, spare = [*linear.columns, linear.constant], [], 0, linear.width
    for j in sorted(range(len(values) - 1), key=lambda j: (values[j].bit_count(), values[j])):
        if values[j] == 0:
            continue
        if values[j] & ~taken == 0:
            values[j], spare = values[j] | 1 << spare, spare + 1
        source = (values[j] & ~taken).bit_length() - 1
        taken |= 1 << source
        targets = values[j] ^ 1 << source
        flips += [(source, bit) for bit in range(targets.bit_length()) if targets >> bit & 1]
        values = [value ^ targets if value >> source & 1 else value for value in values]
    return values, flips
