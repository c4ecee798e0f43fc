"""Layouts with named dims, stated from named digits.

A kernel splits each of its coordinates into digits. Listing the digits in one order gives a
buffer; grouping them into dims says who accesses it. Both together are a layout.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod

from layoutalg import Layout, LayoutError, Swizzle, Swizzled, compose, is_contiguous, recast
from layoutalg.access import bank_conflicts

LANES = 32


@dataclass(frozen=True)
class Index:
    """A layout whose dims have names, such as "warp", "lane" and "step"."""

    layout: Layout
    names: tuple[str, ...]

    def __post_init__(self) -> None:
        if not len(set(self.names)) == len(self.names) == self.layout.ndim:
            raise LayoutError(f"each dim of {self.layout} needs a name of its own: {self.names}")

    @classmethod
    def of(cls, layout: Layout, names: str) -> Index:
        return cls(layout, tuple(names.split()))

    @property
    def first(self) -> Index:
        """The first value of each access."""
        return self.without("value") if "value" in self.names else self

    def extent(self, name: str) -> int:
        return self.layout.shape[self.names.index(name)]

    def only(self, *names: str) -> Index:
        """These dims in this order, with every other coordinate at 0."""
        dims = [self.layout.dims[self.names.index(name)] for name in names]
        return Index(Layout(dims, base=self.layout.base), names)

    def without(self, *names: str) -> Index:
        if stray := set(names) - set(self.names):
            raise LayoutError(f"{sorted(stray)} are not among the dims {self.names}")
        return self.only(*(name for name in self.names if name not in names))

    def over(self, stored: Layout) -> Index:
        """The same accesses in a buffer, if these offsets are flat indices into `stored`."""
        return Index(compose(stored, self.layout), self.names)

    def coordinate(self, shape: Sequence[int], dim: int) -> Index:
        """One coordinate of each element, if these offsets are flat indices into `shape`."""
        return Index(coordinate_of(self.layout, shape, dim), self.names)

    def in_bytes(self, bits: int) -> Index:
        return Index(recast(self.layout, bits, 8), self.names)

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

    def listed(self, digits: str) -> list[str]:
        """The digits of a string, each of which must be known and stand there once."""
        names = digits.split()
        for name in names:
            if name not in self.extents:
                raise LayoutError(f"{name!r} in {digits!r} is not one of {list(self.extents)}")
            if names.count(name) > 1:
                raise LayoutError(f"the digit {name!r} is repeated in {digits!r}")
        return names

    def size(self, digits: str) -> int:
        return prod(self.extents[digit] for digit in self.listed(digits))

    def buffer(
        self, order: str, *, pad: Mapping[str, int] | None = None, broadcast: str = ""
    ) -> Buffer:
        """The buffer that holds digits in `order`. `pad` lengthens the strides of some.

        Values that differ only in the digits of `broadcast` share one place.

        >>> Digits(row=2, column=3).buffer("row column", pad={"row": 1}).strides
        {'row': 4, 'column': 1}
        """
        strides, pad = dict.fromkeys(self.listed(f"{order} {broadcast}"), 0), pad or {}
        if stray := set(pad) - set(order.split()):
            raise LayoutError(f"pad names {sorted(stray)}, which the order {order!r} lacks")
        stride = 1
        for digit in reversed(order.split()):
            strides[digit] = stride + pad.get(digit, 0)
            stride = strides[digit] * self.extents[digit]
        return Buffer(self, strides)

    def index(self, order: str, /, **dims: str) -> Index:
        """The plain buffer that holds digits in `order`, seen through `dims`.

        >>> Digits(row=2, column=3).index("row column", i="column", j="row").layout
        Layout([[(3, 1)], [(2, 3)]])
        """
        return self.buffer(order).index(**dims)


@dataclass(frozen=True)
class Buffer:
    """A stride for each digit that is stored or broadcast."""

    digits: Digits
    strides: Mapping[str, int]

    def index(self, **dims: str) -> Index:
        """Each dim groups some digits. A digit that is in no dim stays at 0."""
        for digit in self.digits.listed(" ".join(dims.values())):
            if digit not in self.strides:
                raise LayoutError(
                    f"the digit {digit!r} is neither stored nor broadcast: the buffer has "
                    f"{' '.join(self.strides)!r}"
                )
        stated = [
            [(self.digits.extents[d], self.strides[d]) for d in dim.split()] or [(1, 0)]
            for dim in dims.values()
        ]
        return Index(Layout(stated), tuple(dims))


def coordinate_of(layout: Layout, shape: Sequence[int], dim: int) -> Layout:
    """One coordinate of the elements that `layout` gives as flat indices into `shape`."""
    return compose(Layout([[(extent, int(d == dim))] for d, extent in enumerate(shape)]), layout)


def without_broadcasts(layout: Layout) -> Layout:
    return Layout([[f for f in dim if f[1]] or [(1, 0)] for dim in layout.dims])


@lru_cache(maxsize=4096)
def count_conflicts(warp: Layout, bits: int, swizzle: Swizzle | None) -> int:
    """The bank conflicts of one instruction, whose items `warp` gives by `(lane, value)`."""
    if warp.shape[1] * bits < 8:  # a code is read with its byte
        warp, bits = Layout([[(e, s // 2) for e, s in dim] for dim in warp.dims]), 8
    stored = Swizzled(warp, swizzle, value_bits=bits) if swizzle else warp
    return bank_conflicts(stored, value_bits=bits, access_bytes=warp.shape[1] * bits // 8)


def prove_cover(name: str, index: Index, shape: Sequence[int]) -> None:
    """Prove that, broadcasts aside, `index` gives each flat index into `shape` once."""
    moving = without_broadcasts(index.layout)
    once = is_contiguous(moving) and moving.size == prod(shape)
    prove(once, f"{name} does not cover each element of {tuple(shape)} once", index)


def prove(holds: bool, complaint: str, index: Index) -> None:
    if not holds:
        raise LayoutError(f"{complaint}: {', '.join(index.names)} -> {index.layout}")
