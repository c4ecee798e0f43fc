"""Counterexamples: each function gives coordinates at which a property fails, or else None."""

from layoutalg.addresses.search import Coordinate, Search, all_injective, find_stray
from layoutalg.errors import LayoutError, integer
from layoutalg.layout import Dim, Layout, extent_of, merge_fragments  # noqa: F401 (the examples use Layout)
from layoutalg.proofs import swizzled
from layoutalg.swizzle import AnyLayout, links_of, split_swizzle

__all__ = ["broken_vector", "collision", "difference", "not_contiguous"]


def difference(a: AnyLayout, b: AnyLayout) -> Coordinate | None:
    """The first coordinate at which two layouts of one shape have different offsets.

    >>> difference(Layout([[(2, 8), (4, 1)]]), Layout([[(8, 1)]]))
    (4,)
    """
    (one, swizzle), (other, other_swizzle) = split_swizzle(a), split_swizzle(b)
    if a.shape != b.shape:
        raise LayoutError(f"the shapes differ: {a.shape} and {b.shape}")
    if a.size == 0:
        return None
    if swizzle or other_swizzle:
        links = links_of(a)[1]
        if links != links_of(b)[1]:
            return swizzled.difference(a, b)
        if not all_injective(links):
            return None if difference(one, other) is None else swizzled.difference(a, b)
    if one.base != other.base:
        return (0,) * a.ndim
    for d in reversed(range(a.ndim)):
        index = _find_first_difference(merge_fragments(one.dims[d]), merge_fragments(other.dims[d]))
        if index is not None:
            return _place_on_dim(a, d, index)
    return None


def collision(layout: AnyLayout) -> tuple[Coordinate, Coordinate] | None:
    """Two coordinates that share an offset.

    >>> collision(Layout([[(3, 3)], [(4, 2)]]))
    ((0, 3), (2, 0))
    """
    strided, links = links_of(layout)
    if layout.size == 0:
        return None
    clash = Search(strided).collision()
    return clash if clash or all_injective(links) else swizzled.collision(layout)


def not_contiguous(layout: AnyLayout) -> tuple[Coordinate, ...] | None:
    """One coordinate whose offset is outside 0 to `size - 1`, or else two that collide.

    >>> not_contiguous(Layout([[(2, 4)], [(3, 1)]]))
    ((1, 2),)
    """
    if split_swizzle(layout)[0].size == 0:
        return None
    outside = find_stray(*links_of(layout), layout.size)
    return collision(layout) if outside is None else (outside,)


def broken_vector(layout: AnyLayout, width: int, *, dim: int = -1) -> Coordinate | None:
    """A coordinate at which `dim` is not stored as whole, aligned runs of `width` values.

    The value there is out of place in its run, or starts a run that is misaligned or cut short.

    >>> broken_vector(Layout([[(4, 6)], [(4, 1)]]), 4)
    (1, 0)
    """
    strided, swizzle = split_swizzle(layout)
    d, width = resolve_dim(strided, dim), integer(width, "a width", least=1)
    extent = layout.shape[d]
    if layout.size == 0 or width == 1:
        return None
    if extent % width:
        return _place_on_dim(layout, d, extent - extent % width)
    if swizzle and not swizzled.keeps_runs(links_of(layout)[1], width):
        return swizzled.broken_vector(layout, width, d)
    run, step = merge_fragments(strided.dims[d])[-1]
    if strided.base % width or step != 1:
        return _place_on_dim(layout, d, 0 if strided.base % width else 1)
    if run % width:
        return _place_on_dim(layout, d, run)
    for other, stated in enumerate(map(merge_fragments, strided.dims)):
        for level, (count, stride) in enumerate(stated[:-1] if other == d else stated):
            if count > 1 and stride % width:
                return _place_on_dim(layout, other, extent_of(stated[level + 1 :]))
    return None


def resolve_dim(layout: AnyLayout, dim: int) -> int:
    """The number of a dim, counted from 0."""
    if not -layout.ndim <= integer(dim, "a dim") < layout.ndim:
        raise LayoutError(f"shape {layout.shape} has no dim {dim}")
    return int(dim) % layout.ndim


def _find_first_difference(one: Dim, other: Dim) -> int | None:
    """The first index at which two coalesced dims of one extent differ."""
    finer = 1
    for (extent, stride), (other_extent, other_stride) in zip(one[::-1], other[::-1], strict=False):
        if stride != other_stride:
            return finer
        if extent != other_extent:
            return finer * min(extent, other_extent)
        finer *= extent
    return None


def _place_on_dim(layout: AnyLayout, dim: int, index: int) -> Coordinate:
    return tuple(index if d == dim else 0 for d in range(layout.ndim))
