"""Layouts with named dims, stated from named digits.

A kernel splits each of its coordinates into digits. Listing the digits in one order gives a
buffer; grouping them into dims says who accesses it. Both together are a layout.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod

from layoutalg import Layout, compose

LANES = 32


@dataclass(frozen=True)
class Index:
    """A layout whose dims have names, such as "warp", "lane" and "step"."""

    layout: Layout
    names: tuple[str, ...]

    @classmethod
    def of(cls, layout: Layout, names: str) -> Index:
        return cls(layout, tuple(names.split()))

    def extent(self, name: str) -> int:
        return self.layout.shape[self.names.index(name)]

    def only(self, *names: str) -> Index:
        """These dims in this order, with every other coordinate at 0."""
        dims = [self.layout.dims[self.names.index(name)] for name in names]
        return Index(Layout(dims, base=self.layout.base), names)

    def without(self, *names: str) -> Index:
        return self.only(*(name for name in self.names if name not in names))

    def deal(self, tile: str, to: Index) -> Index:
        """Replace the dims `tile` by those of `to`, whose offsets are flat indices into them."""
        rest = self.without(*tile.split())
        dealt = compose(self.only(*tile.split()).layout, to.layout)
        return Index(Layout(rest.layout.dims + dealt.dims, base=dealt.base), rest.names + to.names)

    def cyclic(self, tile: str, width: int) -> Index:
        """Deal a tile to a warp's lanes in turn, `width` values at a time: `(i, lane, value)`."""
        turns = self.only(*tile.split()).layout.size // (LANES * width)
        return self.deal(tile, Index.of(Layout.row_major((turns, LANES, width)), "i lane value"))


class Digits:
    """The extents of named digits. Every list of digits is a string, coarsest first."""

    def __init__(self, **extents: int) -> None:
        self.extents = extents

    def size(self, digits: str) -> int:
        return prod(self.extents[digit] for digit in digits.split())

    def index(self, order: str, pad: Mapping[str, int] | None = None, /, **dims: str) -> Index:
        """The buffer that holds digits in `order`, seen through `dims`.

        A digit that is not in `order` has stride 0. `pad` lengthens a digit's stride.

        >>> Digits(row=2, column=3).index("row column", {"row": 1}, i="column", j="row").layout
        Layout([[(3, 1)], [(2, 4)]])
        """
        strides, stride = {}, 1
        for digit in reversed(order.split()):
            strides[digit] = stride + (pad or {}).get(digit, 0)
            stride = strides[digit] * self.extents[digit]
        stated = [
            [(self.extents[d], strides.get(d, 0)) for d in dim.split()] or [(1, 0)]
            for dim in dims.values()
        ]
        return Index(Layout(stated), tuple(dims))
