"""`Layout`: where each value of a tensor lies in a buffer."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from layoutalg.display import draw_value
from layoutalg.errors import LayoutError, integer, integers
from layoutalg.strided.composition import index_strided
from layoutalg.strided.fragments import MAX_ENUMERATED as MAX_ENUMERATED
from layoutalg.strided.fragments import Dim as Dim
from layoutalg.strided.fragments import Fragment as Fragment
from layoutalg.strided.fragments import bounds as bounds
from layoutalg.strided.fragments import check_int64, format_layout, list_offsets, offset_along
from layoutalg.strided.fragments import extent_of as extent_of
from layoutalg.strided.fragments import flat as flat
from layoutalg.strided.fragments import merge_fragments as merge_fragments
from layoutalg.strided.fragments import unravel as unravel

MAX_LISTED = 2**28
"""The most elements that `Layout.offsets` lists: 2 GiB of int64."""


class Physical(NamedTuple):
    """A layout as flat lists: fragment 0 of every dim, then fragment 1 of every dim, and so on."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    tiling: tuple[int, ...]
    """The number of fragments in each logical dim."""


@dataclass(frozen=True, init=False, repr=False, slots=True)
class Layout:
    """A map from coordinates to offsets, both counted in values.

    Each logical dim is a list of `(extent, stride)` fragments, coarsest first. A coordinate is
    written in mixed radix over its dim's extents, and each digit adds `digit * stride` to `base`.
    `==` compares the fragments as they are written, and `same_addresses` compares the offsets.

    >>> layout = Layout([[(2, 48), (4, 3)], [(4, 12), (3, 1)]])
    >>> layout.shape, layout.tile, layout.offset(5, 7)
    ((8, 12), (4, 3), 76)
    """

    dims: tuple[Dim, ...]
    """For each logical dim, its `(extent, stride)` fragments, coarsest first."""
    base: int
    """The offset of the first coordinate."""

    def __init__(self, dims: Iterable[Iterable[Sequence[int]]], *, base: int = 0) -> None:
        try:
            stated = tuple(tuple(_read_fragment(pair) for pair in dim) for dim in dims)
        except TypeError:
            raise LayoutError(
                f"expected a list of (extent, stride) pairs for each dim, not {dims!r}"
            ) from None
        if () in stated:
            raise LayoutError(f"dim {stated.index(())} has no fragment; state it as [(1, 0)]")
        object.__setattr__(self, "dims", stated)
        object.__setattr__(self, "base", integer(base, "the base"))

    @classmethod
    def row_major(cls, shape: Sequence[int]) -> Layout:
        """The dense layout whose last dim is fastest.

        >>> Layout.row_major((2, 3))
        Layout([[(2, 3)], [(3, 1)]])
        """
        extents = integers(shape, "an extent", least=0)
        return cls([[(extent, prod(extents[d + 1 :]))] for d, extent in enumerate(extents)])

    @classmethod
    def from_physical(
        cls,
        shape: Sequence[int],
        strides: Sequence[int],
        tiling: Sequence[int] | None = None,
        *,
        base: int = 0,
    ) -> Layout:
        """The inverse of `physical`. With no `tiling`, every physical dim is a logical one.

        >>> Layout.from_physical([2, 4, 4, 3], [48, 12, 3, 1], [2, 2])
        Layout([[(2, 48), (4, 3)], [(4, 12), (3, 1)]])
        """
        if len(shape) != len(strides):
            raise LayoutError(
                f"the shape has {len(shape)} dims but there are {len(strides)} strides"
            )
        stated = [1] * len(shape) if tiling is None else tiling
        counts = [integer(count, "a tiling count", least=1) for count in stated]
        if sum(counts) != len(shape):
            raise LayoutError(
                f"tiling {counts} adds up to {sum(counts)}, but the shape has {len(shape)} dims"
            )
        dims: list[list[Fragment]] = [[] for _ in counts]
        for (d, _), extent, stride in zip(level_major(counts), shape, strides, strict=True):
            dims[d].append((extent, stride))
        return cls(dims, base=base)

    @property
    def physical(self) -> Physical:
        """The shape, strides and tiling of the physical dims, without `base`."""
        tiling = tuple(map(len, self.dims))
        pairs = [self.dims[d][level] for d, level in level_major(tiling)]
        return Physical(tuple(e for e, _ in pairs), tuple(s for _, s in pairs), tiling)

    @property
    def shape(self) -> tuple[int, ...]:
        """The logical extents."""
        return tuple(map(extent_of, self.dims))

    @property
    def ndim(self) -> int:
        """The number of logical dims."""
        return len(self.dims)

    @property
    def size(self) -> int:
        """The number of coordinates."""
        return prod(self.shape)

    @property
    def is_tiled(self) -> bool:
        """Whether some dim has more than one fragment."""
        return any(len(dim) > 1 for dim in self.dims)

    @property
    def tile(self) -> tuple[int, int]:
        """The extents of the last two dims without their coarsest fragments."""
        if self.ndim < 2:
            raise LayoutError(f"a tile needs two logical dims, and this layout has {self.ndim}")
        return extent_of(self.dims[-2][1:]), extent_of(self.dims[-1][1:])

    @property
    def T(self) -> Layout:
        """The same memory with the last two dims swapped. Fewer dims stay as they are."""
        return Layout(self.dims[:-2] + self.dims[-2:][::-1], base=self.base)

    def permute(self, *order: int) -> Layout:
        """The same memory, with dim `order[i]` as dim `i`."""
        if sorted(integer(d, "a dim") for d in order) != list(range(self.ndim)):
            raise LayoutError(f"{order} is not an order of the dims 0 to {self.ndim - 1}")
        return Layout([self.dims[d] for d in order], base=self.base)

    def offset(self, *coordinate: Any) -> Any:
        """The offset of one coordinate. Integer arrays broadcast, and give an int64 array."""
        if len(coordinate) != self.ndim:
            raise LayoutError(
                f"shape {self.shape} takes {self.ndim} coordinates, not {len(coordinate)}"
            )
        total = self.base
        for d, (dim, given) in enumerate(zip(self.dims, coordinate, strict=True)):
            if isinstance(given, np.ndarray) and given.dtype.kind in "iu":
                check_int64(self)
                outside = given[(given < 0) | (given >= extent_of(dim))].tolist()[:1]
                index: Any = given.astype(np.int64, copy=False)
            else:
                index = integer(given, "a coordinate")
                outside = [] if 0 <= index < extent_of(dim) else [index]
            if outside:
                raise LayoutError(
                    f"coordinate {outside[0]} is outside dim {d} of shape {self.shape}"
                )
            total = total + offset_along(dim, index)
        return total

    def offsets(self) -> NDArray[np.int64]:
        """Every offset, as an array of the logical shape."""
        if self.size > MAX_LISTED:
            raise LayoutError(
                f"shape {self.shape} has {self.size} elements and offsets() lists at most "
                f"{MAX_LISTED}; ask offset() for the ones that you need"
            )
        return list_offsets(self)

    def __getitem__(self, key: Any) -> Layout:
        """Index as in NumPy: `layout[key].offsets() == layout.offsets()[key]`, or an error.

        >>> Layout.row_major((4, 6))[1, ::-2]
        Layout([[(3, -2)]], base=11)
        """
        return wrap_parts(*index_strided(self, key))

    __iter__ = None

    def _repr_svg_(self) -> str:
        return draw_value("layouts", "grid", self)

    def __repr__(self) -> str:
        return format_layout(self)


def assemble(dims: Iterable[Iterable[Sequence[int]]], base: int = 0) -> Layout:
    """The layout with these `(extent, stride)` fragments for each dim, coarsest first.

    `assemble(fragments(layout), layout.base) == layout`.
    """
    return Layout(dims, base=base)


def fragments(layout: Layout, *, rank: int | None = None) -> list[list[Fragment]]:
    """For each logical dim, its `(extent, stride)` pairs. `rank` insists on that many dims.

    >>> fragments(assemble([[(2, 48), (4, 3)], [(12, 1)]]))
    [[(2, 48), (4, 3)], [(12, 1)]]
    """
    require_plain(layout, "the argument of fragments")
    if rank is not None and layout.ndim != rank:
        raise LayoutError(
            f"expected {rank} logical dims, but shape {layout.shape} has {layout.ndim}"
        )
    return [list(dim) for dim in layout.dims]


def wrap_parts(dims: tuple[Dim, ...], base: int) -> Layout:
    """Make a layout of tuples that an operation has just built, without checking them again."""
    layout = object.__new__(Layout)
    object.__setattr__(layout, "dims", dims)
    object.__setattr__(layout, "base", base)
    return layout


def require_plain(layout: object, what: str = "the layout") -> Layout:
    """Return a `Layout` as it is, and refuse anything else, a swizzled layout included."""
    if not isinstance(layout, Layout):
        raise LayoutError(f"{what} must be a plain Layout, not a {type(layout).__name__}")
    return layout


def level_major(tiling: Sequence[int]) -> list[tuple[int, int]]:
    """The `(logical dim, fragment)` of each physical dim."""
    levels = range(max(tiling, default=0))
    return [(d, level) for level in levels for d, count in enumerate(tiling) if level < count]


def _read_fragment(pair: Sequence[int]) -> Fragment:
    if len(pair) != 2:
        raise LayoutError(f"a fragment is an (extent, stride) pair, not {pair!r}")
    return integer(pair[0], "an extent", least=0), integer(pair[1], "a stride")
