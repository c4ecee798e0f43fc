"""Hypothesis strategies for layouts and quantized tensors, and `check` for your own code.

Everything shrinks towards few dims, small extents, dense strides and no base.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from math import isqrt, prod
from typing import NamedTuple

import numpy as np

from layoutalg import tile_order
from layoutalg.errors import LayoutError, integer, integers
from layoutalg.layout import Layout, bounds, merge_fragments, require_plain
from layoutalg.quant.codecs import E4M3_MAX_BYTE
from layoutalg.quant.tensor import QuantizedTensor
from layoutalg.recovery.checking import Disagreement, check
from layoutalg.scheme import BLOCK
from layoutalg.storage import Storage
from layoutalg.swizzle import AnyLayout, Swizzle, Swizzled

try:
    from hypothesis import strategies as st
    from hypothesis.extra.numpy import arrays
except ImportError as error:
    raise ImportError("layoutalg.strategies needs Hypothesis: pip install hypothesis") from error

__all__ = [
    "Disagreement",
    "TileOrder",
    "check",
    "coordinates",
    "layouts",
    "quantized_tensors",
    "restatements",
    "storages",
    "swizzled",
    "tile_orders",
]

_MAX_EXTENT = 9
_MAX_FACTORS = 3


class _Placing(NamedTuple):
    """A fragment's place in memory."""

    rank: int
    """Strides rise with the rank. Among equals, later fragments are finer, as if row-major."""
    gap: int
    """Added to the least stride that clears the finer fragments, and -1 doubles that stride.

    Where fragments may overlap, this is the stride itself.
    """
    sign: int


@st.composite
def layouts(
    draw: st.DrawFn,
    shape: Sequence[int] | None = None,
    *,
    injective: bool = False,
    contiguous: bool = False,
    max_dims: int = 3,
    max_size: int = 512,
) -> Layout:
    """Layouts of `shape`, or of any shape within `max_dims` and `max_size`.

    The layouts have odd extents, extents of 1, gaps, overlaps, zero and negative strides and a
    base, except as `injective` or `contiguous` rule those out. No offset is negative.
    """
    free = not (injective or contiguous) and draw(st.booleans())
    gaps = (0,) if contiguous else tuple(range(31)) if free else (0, 0, 1, 2, -1)
    drawn: list[list[tuple[int, _Placing]]] = []
    if shape is None:
        # One flat list, so that shrinking can delete a fragment with all that was drawn for it.
        room, most = integer(max_size, "max_size", least=1), integer(max_dims, "max_dims", least=1)
        for starts_dim, extent, placing in draw(_fragment_lists(gaps)):
            if not drawn or (starts_dim and len(drawn) < most):
                drawn.append([])
            drawn[-1].append((min(extent, room), placing))
            room //= min(extent, room)
    else:
        for extent in integers(shape, "an extent", least=0):
            drawn.append([(part, draw(_placings(gaps))) for part in _draw_factors(draw, extent)])

    dims = [[(extent, 0) for extent, _ in dim] for dim in drawn]
    places = [(d, i) for d, dim in enumerate(drawn) for i in range(len(dim))][::-1]
    reach = 0
    for d, i in sorted(places, key=lambda place: drawn[place[0]][place[1]][1].rank):
        extent, (_, gap, sign) = drawn[d][i]
        stride = gap if free else reach + 1 + (reach + 1 if gap < 0 else gap)
        reach += max(extent - 1, 0) * stride
        dims[d][i] = extent, sign * stride
    if injective and not contiguous and draw(st.integers(0, 4)) == 4:
        dims = _interleave_finest(dims)
    lowest = 0 if contiguous else draw(st.sampled_from([0, 0, 0, 1, 2, 7]))
    return Layout(dims, base=lowest - min(bounds(Layout(dims))[0], 0))


@st.composite
def swizzled(
    draw: st.DrawFn, layout: Layout, *, max_swizzles: int = 2, value_bits: int = 8
) -> Swizzled:
    """`layout` under one swizzle or more, on its lowest 8 bits: `layouts().flatmap(swizzled)`."""
    swizzles = []
    for _ in range(draw(st.integers(1, integer(max_swizzles, "max_swizzles", least=1)))):
        bits, base = draw(st.integers(1, 2)), draw(st.integers(0, 2))
        shift = draw(st.integers(bits, 4)) * draw(st.sampled_from([1, 1, -1]))
        swizzles.append(Swizzle(bits, base, shift, unit_bits=value_bits))
    return Swizzled(layout, swizzles, value_bits=value_bits)


def coordinates(of: AnyLayout | Sequence[int]) -> st.SearchStrategy[tuple[int, ...]]:
    """Coordinates within a layout or a shape."""
    shape = of.shape if isinstance(of, AnyLayout) else integers(of, "an extent", least=0)
    if 0 in shape:
        raise LayoutError(f"shape {shape} has no coordinates")
    return st.tuples(*(st.integers(0, extent - 1) for extent in shape))


@st.composite
def restatements(draw: st.DrawFn, layout: Layout) -> Layout:
    """Other statements of the same addresses: fragments joined and split, and idle ones added."""
    dims = []
    for dim in require_plain(layout).dims:
        stated = []
        for extent, stride in merge_fragments(dim):
            parts = _draw_factors(draw, extent)
            for i, part in enumerate(parts):
                step = draw(st.integers(0, 30)) if part == 1 else stride * prod(parts[i + 1 :])
                stated.append((part, step))
        dims.append(stated)
    return Layout(dims, base=layout.base)


@st.composite
def storages(draw: st.DrawFn, axes: Sequence[str] = ("K", "N")) -> tuple[Storage, dict[str, int]]:
    """A storage over `axes`, with extents that are whole tiles of it."""
    pieces = draw(st.lists(st.tuples(st.sampled_from(list(axes)), st.integers(1, 5)), max_size=4))
    tile = {axis: prod(count for a, count in pieces if a == axis) for axis in axes}
    extents = {axis: tile[axis] * draw(st.integers(1, 4)) for axis in axes}
    return Storage(pieces, draw(st.permutations(list(axes)))), extents


class TileOrder(NamedTuple):
    """The arguments of `tile_order.kernel_values_read` and `tile_order.rows_read`."""

    k: int
    lines: int
    tile: tuple[int, int]
    words_per_load: int
    across: str

    @property
    def matrix(self) -> Layout:
        """The statement `[k, lines]`."""
        return tile_order.matrix_values(tile_order.kernel_values_read(*self))


@st.composite
def tile_orders(draw: st.DrawFn) -> TileOrder:
    """Valid sizes, tiles and loads, up to three tiles each way."""
    tk, tl = draw(_tiles())
    return TileOrder(
        k=tk * draw(st.integers(1, 3)),
        lines=tl * draw(st.integers(1, 3)),
        tile=(tk, tl),
        words_per_load=draw(st.sampled_from([1, 2, 3, 4, 6, 8, 16, 32, 64, 128])),
        across=draw(st.sampled_from(["N", "M"])),
    )


@st.composite
def quantized_tensors(draw: st.DrawFn, shape: Sequence[int] | None = None) -> QuantizedTensor:
    """NVFP4 tensors of `shape`, or small matrices, with blocks along the last dim.

    Each tensor has any codes and finite scales, in rows order or a padded tile order, and one
    tensor scale or one for each line, which multiplies or divides.
    """
    if shape is None:
        shape = draw(st.integers(1, 12)), BLOCK * draw(st.integers(1, 10))
    *lines, k = integers(shape, "an extent", least=0)
    if k % BLOCK:
        raise LayoutError(f"k={k} is not a multiple of the {BLOCK}-value block")
    factors = st.sampled_from([1.0, 2.0**-10]) | st.floats(2.0**-20, 16, width=32)
    scale_bytes = st.just(0x38) | st.integers(0, E4M3_MAX_BYTE)
    q = QuantizedTensor.from_packed(
        draw(arrays(np.uint8, (*lines, k // 2))),
        draw(arrays(np.uint8, (*lines, k // BLOCK), elements=scale_bytes)),
        draw(factors | arrays(np.float32, tuple(lines), elements=factors)),
        divides=draw(st.booleans()),
    )
    tile = draw(st.none() | _tiles()) if lines else None
    return q.to_tile_order(tile) if tile else q


@cache  # building a strategy takes longer than drawing from it
def _placings(gaps: tuple[int, ...]) -> st.SearchStrategy[_Placing]:
    # One draw for gap and sign: Hypothesis deletes a list's element only if it takes few draws.
    steps = st.sampled_from([(gap, sign) for sign in (1, 1, -1) for gap in gaps])
    return st.builds(lambda rank, step: _Placing(rank, *step), st.integers(0, 7), steps)


@cache
def _fragment_lists(gaps: tuple[int, ...]) -> st.SearchStrategy[list[tuple[bool, int, _Placing]]]:
    """Lists of fragments, each as `(whether it starts a dim, extent, placing)`."""
    fragment = st.tuples(st.booleans(), st.integers(1, _MAX_EXTENT), _placings(gaps))
    return st.lists(fragment, min_size=1, max_size=8)


@cache
def _tiles() -> st.SearchStrategy[tuple[int, int]]:
    return st.tuples(st.integers(1, 8).map(lambda blocks: BLOCK * blocks), st.integers(1, 8))


def _draw_factors(draw: st.DrawFn, extent: int) -> list[int]:
    """Extents that multiply to `extent`, ones included."""
    parts: list[int] = []
    for _ in range(draw(st.integers(0, _MAX_FACTORS - 1)) if extent else 0):
        small = [n for n in range(1, min(isqrt(extent), 4096) + 1) if extent % n == 0]
        parts.insert(0, draw(st.sampled_from(sorted({*small, *(extent // n for n in small)}))))
        extent //= parts[0]
    return [extent, *parts]


def _interleave_finest(dims: list[list[tuple[int, int]]]) -> list[list[tuple[int, int]]]:
    """Weave the finest two fragments together with no overlap, as strides 2 and 3 can."""
    moving = sorted(
        (abs(s), e, d, i) for d, dim in enumerate(dims) for i, (e, s) in enumerate(dim) if e > 1
    )
    if len(moving) < 2:
        return dims
    (_, m, *first), (_, n, *second) = moving[:2]
    # Strides n and n + 1 collide only across n steps of the second, and it has fewer.
    reach = (m - 1) * n + (n - 1) * (n + 1)
    woven = [[(extent, stride * (reach + 1)) for extent, stride in dim] for dim in dims]
    woven[first[0]][first[1]], woven[second[0]][second[1]] = (m, n), (n, n + 1)
    return woven
