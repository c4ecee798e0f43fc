"""Facts about layouts, proved from their fragments: the cost does not grow with their size.

`layoutalg.witness` has the coordinates that show why one of them is false.
"""

from itertools import islice
from math import gcd

from layoutalg import witness
from layoutalg.addresses.links import only_swizzles, period_of
from layoutalg.addresses.search import Coordinate, find_holders
from layoutalg.errors import LayoutError, integer
from layoutalg.layout import Layout, bounds, flat, merge_fragments  # noqa: F401 (the examples use Layout)
from layoutalg.swizzle import AnyLayout, Swizzle, links_of, split_swizzle


def same_addresses(a: AnyLayout, b: AnyLayout) -> bool:
    """Whether two layouts have one shape, and the same offset at every coordinate.

    >>> same_addresses(Layout([[(2, 4), (4, 1)]]), Layout([[(8, 1)]]))
    True
    """
    return links_of(a)[0].shape == links_of(b)[0].shape and witness.difference(a, b) is None


def is_injective(layout: AnyLayout) -> bool:
    """Whether no two coordinates share an offset.

    The question is NP-hard in general, so past a budget of steps it raises instead of guessing.

    >>> is_injective(Layout([[(2, 3)], [(3, 2)]])), is_injective(Layout([[(3, 3)], [(4, 2)]]))
    (True, False)
    """
    low, high = bounds(split_swizzle(layout)[0])
    return layout.size == 0 or (layout.size <= high - low + 1 and witness.collision(layout) is None)


def is_contiguous(layout: AnyLayout) -> bool:
    """Whether every offset from 0 to `size - 1` occurs exactly once, in any order.

    >>> is_contiguous(Layout([[(2, 1)], [(3, 2)]])), is_contiguous(Layout([[(2, 4)], [(3, 1)]]))
    (True, False)
    """
    strided, links = links_of(layout)
    if layout.size == 0 or layout.size % period_of(links) or not only_swizzles(links):
        return witness.not_contiguous(layout) is None
    covered = 1
    for stride, extent in sorted((abs(s), e) for e, s in flat(strided) if e > 1):
        if stride != covered:
            return False
        covered *= extent
    return bounds(strided)[0] == 0


def widest_vector(layout: AnyLayout, *, dim: int = -1) -> int:
    """The most values along `dim` that one aligned access can take.

    The dim is whole runs of that many values. Each run has consecutive offsets and starts at a
    multiple of its length. Every divisor of the result has the same property. Where a swizzle
    leaves the question undecided, the result is the width that the swizzle is sure to keep.

    >>> widest_vector(Layout([[(4, 20)], [(16, 1)]]))
    4
    """
    strided, swizzle = split_swizzle(layout)
    d = witness.resolve_dim(strided, dim)
    *outer, (run, step) = merge_fragments(strided.dims[d])
    if layout.size == 0:
        return 1
    others = [outer, *strided.dims[:d], *strided.dims[d + 1 :]]
    strides = [stride for fragments in others for extent, stride in fragments if extent > 1]
    widest = gcd(run, strided.base, *strides) if step == 1 else 1
    if swizzle is None:
        return widest
    try:
        return _narrow_vector(layout, d)
    except LayoutError:
        links = links_of(layout)[1]
        kept = (1 << x.base if isinstance(x, Swizzle) else widest_vector(x) for x in links)
        return gcd(widest, *kept)


def _narrow_vector(layout: AnyLayout, d: int) -> int:
    """Find the widest vector, from the whole dim down. Each broken run rules out some widths."""
    width = layout.shape[d]
    while (at := witness.broken_vector(layout, width, dim=d)) is not None:
        width = gcd(width, at[d], layout.offset(*at))
    return width


def coordinate_at(layout: AnyLayout, offset: int) -> Coordinate | None:
    """The coordinate that has this offset, or None if it is a gap. Several are an error.

    >>> layout = Layout([[(2, 48), (4, 3)], [(4, 12), (3, 1)]])
    >>> coordinate_at(layout, 76), coordinate_at(layout, 96)
    ((5, 7), None)
    """
    wanted = integer(offset, "an offset")
    if split_swizzle(layout)[0].size == 0:
        return None
    found = sorted(islice(find_holders(*links_of(layout), wanted), 2))
    if len(found) > 1:
        raise LayoutError(f"offset {wanted} holds more than one coordinate: {found[0]}, {found[1]}")
    return found[0] if found else None
