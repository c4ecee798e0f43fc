"""Witnesses for swizzled layouts, where the fragments alone do not settle the question.

Over powers of two the answer comes from the layout's map on bits. Otherwise it comes from one
period: along each dim a swizzled layout repeats itself, moved by a fixed distance, so a box at the
origin shows all that happens. Neither cost grows with the number of tiles.
"""

from collections.abc import Sequence
from math import gcd, lcm, prod
from typing import Any

import numpy as np

from layoutalg.addresses.linear import Span, linear_of
from layoutalg.addresses.links import Link, Swizzle
from layoutalg.addresses.search import Coordinate, find_first, find_holders
from layoutalg.layout import Dim, Layout, extent_of, merge_fragments, unravel
from layoutalg.swizzle import AnyLayout, links_of


def keeps_runs(links: Sequence[Link], width: int) -> bool:
    """Whether the links only exchange whole, aligned runs of this many addresses."""
    return all(isinstance(link, Swizzle) and (1 << link.base) % width == 0 for link in links)


def difference(a: AnyLayout, b: AnyLayout) -> Coordinate | None:
    if (one := linear_of(*links_of(a))) and (other := linear_of(*links_of(b))):
        indices = [0, *(1 << j for j in range(len(one.columns)))]
        return next((unravel(i, a.shape) for i in indices if one.at(i) != other.at(i)), None)
    box = [lcm(p, q) + 1 for p, q in zip(_find_periods(a), _find_periods(b), strict=True)]
    return find_first(*links_of(a), box, lambda at: a.offset(*at) != b.offset(*at))


def collision(layout: AnyLayout) -> tuple[Coordinate, Coordinate] | None:
    if found := linear_of(*links_of(layout)):
        kernel = Span(found.columns).kernel
        return (unravel(0, layout.shape), unravel(kernel[0], layout.shape)) if kernel else None

    def repeats(at: tuple[Any, ...]) -> Any:
        offsets = np.asarray(layout.offset(*at))
        repeated = np.ones(offsets.shape, bool)
        repeated.flat[np.unique(offsets, return_index=True)[1]] = False
        return repeated

    second = find_first(*links_of(layout), layout.shape, repeats)
    if second is None:
        return None
    return next(find_holders(*links_of(layout), layout.offset(*second))), second


def broken_vector(layout: AnyLayout, width: int, d: int) -> Coordinate | None:
    """`witness.broken_vector`, for a width that divides dim `d`.

    The value before the coordinate that is returned lies in its right place.
    """
    if found := linear_of(*links_of(layout)):
        below, bits = prod(layout.shape[d + 1 :]), width.bit_length() - 1
        places = {below << j: 1 << j for j in range(bits)}
        if found.constant % width:
            return (0,) * layout.ndim
        for index in sorted(
            (1 << j for j in range(len(found.columns))), key=lambda i: i not in places
        ):
            moved = found.at(index) ^ found.constant
            if moved != places[index] if index in places else moved % width:
                return unravel(index, layout.shape)
        return None

    def out_of_place(at: tuple[Any, ...]) -> Any:
        offsets, place = layout.offset(*at), at[d] % width
        return offsets != offsets.take((at[d] - place).ravel(), axis=d) // width * width + place

    box = [lcm(p, width if i == d else 1) + 1 for i, p in enumerate(_find_periods(layout))]
    return find_first(*links_of(layout), box, out_of_place)


def _find_periods(layout: AnyLayout) -> list[int]:
    """For each dim, a step that changes the offset by the same amount wherever it is taken."""

    def period(dim: Dim, multiple: int) -> int:
        (_, stride), *tile = merge_fragments(dim)
        return extent_of(tile) * multiple // gcd(multiple, stride)

    strided, links = links_of(layout)
    step = 1
    for link in reversed(links):
        step = period(link.dims[0], step) if isinstance(link, Layout) else lcm(step, link.period)
    return [period(dim, step) for dim in strided.dims]
