"""Why a property fails. Each function gives the coordinates that show it, or None if it holds."""

import numpy as np
from numpy.typing import NDArray

from layoutalg.data.boxes import boxes, coordinates
from layoutalg.errors import LayoutError, integer
from layoutalg.layout import Dim, Layout, bounds, extent_of, flat, unravel  # noqa: F401 (examples)
from layoutalg.operations.composition import MAX_ENUMERATED, merged
from layoutalg.proofs.search import Coordinate, Search, coordinate_of
from layoutalg.swizzle import AnyLayout, taken_apart

__all__ = ["broken_vector", "collision", "difference", "not_contiguous"]


def difference(a: AnyLayout, b: AnyLayout) -> Coordinate | None:
    """The first coordinate at which two layouts of one shape have different offsets.

    >>> difference(Layout([[(2, 8), (4, 1)]]), Layout([[(8, 1)]]))
    (4,)
    """
    (one, swizzle), (other, other_swizzle) = taken_apart(a), taken_apart(b)
    if a.shape != b.shape:
        raise LayoutError(f"the shapes differ: {a.shape} and {b.shape}")
    if a.size == 0:
        return None
    if swizzle != other_swizzle:
        start = coordinates(next(boxes(a.shape, MAX_ENUMERATED)))
        found = _first(np.asarray(a.offset(*start) != b.offset(*start)))
        return _first(_listed(a) != _listed(b)) if found is None else found
    if one.base != other.base:
        return (0,) * a.ndim
    for d in reversed(range(a.ndim)):
        index = _parting(merged(one.dims[d]), merged(other.dims[d]))
        if index is not None:
            return _along(a, d, index)
    return None


def collision(layout: AnyLayout) -> tuple[Coordinate, Coordinate] | None:
    """Two coordinates that share an offset.

    >>> collision(Layout([[(3, 3)], [(4, 2)]]))
    ((0, 3), (2, 0))
    """
    return Search(taken_apart(layout)[0]).collision() if layout.size else None


def not_contiguous(layout: AnyLayout) -> tuple[Coordinate, ...] | None:
    """One coordinate whose offset is outside 0 to `size - 1`, or else two that collide.

    >>> not_contiguous(Layout([[(2, 4)], [(3, 1)]]))
    ((1, 2),)
    """
    strided, swizzle = taken_apart(layout)
    if layout.size == 0:
        return None
    if swizzle and layout.size % swizzle.period:
        stray = _first(_listed(layout) >= layout.size)
        return collision(layout) if stray is None else (stray,)
    low, high = bounds(strided)
    if low < 0 or high >= layout.size:
        extreme = [e - 1 if (stride < 0) == (low < 0) else 0 for e, stride in flat(strided)]
        return (coordinate_of(strided, extreme),)
    return collision(layout)


def broken_vector(layout: AnyLayout, width: int, *, dim: int = -1) -> Coordinate | None:
    """A coordinate at which `dim` is not stored as whole, aligned runs of `width` values.

    It is out of place in its run, or it starts a run that is misaligned or cut short.

    >>> broken_vector(Layout([[(4, 6)], [(4, 1)]]), 4)
    (1, 0)
    """
    strided, swizzle = taken_apart(layout)
    d, width = checked_dim(strided, dim), integer(width, "a width", least=1)
    extent = layout.shape[d]
    if layout.size == 0 or width == 1:
        return None
    if extent % width:
        return _along(layout, d, extent - extent % width)
    if swizzle and (1 << swizzle.base) % width:
        offsets = np.moveaxis(_listed(layout), d, -1)
        place = np.arange(extent) % width
        wrong = offsets != offsets[..., np.arange(extent) - place] // width * width + place
        return _first(np.moveaxis(wrong, -1, d))
    run, step = merged(strided.dims[d])[-1]
    if strided.base % width or step != 1:
        return _along(layout, d, 0 if strided.base % width else 1)
    if run % width:
        return _along(layout, d, run)
    for other, stated in enumerate(map(merged, strided.dims)):
        for level, (count, stride) in enumerate(stated[:-1] if other == d else stated):
            if count > 1 and stride % width:
                return _along(layout, other, extent_of(stated[level + 1 :]))
    return None


def checked_dim(layout: AnyLayout, dim: int) -> int:
    if not -layout.ndim <= integer(dim, "a dim") < layout.ndim:
        raise LayoutError(f"shape {layout.shape} has no dim {dim}")
    return int(dim) % layout.ndim


def _parting(one: Dim, other: Dim) -> int | None:
    """The first index at which two coalesced dims of one extent differ."""
    finer = 1
    for (extent, stride), (other_extent, other_stride) in zip(one[::-1], other[::-1], strict=False):
        if stride != other_stride:
            return finer
        if extent != other_extent:
            return finer * min(extent, other_extent)
        finer *= extent
    return None


def _along(layout: AnyLayout, dim: int, index: int) -> Coordinate:
    return tuple(index if d == dim else 0 for d in range(layout.ndim))


def _first(wrong: NDArray[np.bool_]) -> Coordinate | None:
    return unravel(int(wrong.argmax()), wrong.shape) if wrong.any() else None


def _listed(layout: AnyLayout) -> NDArray[np.int64]:
    if layout.size > MAX_ENUMERATED:
        raise LayoutError(
            f"undecided: this swizzle calls for listing the offsets, and shape {layout.shape} "
            f"has more than {MAX_ENUMERATED}; ask about one tile"
        )
    return layout.offsets()
