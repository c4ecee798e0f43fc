"""Witnesses for swizzled layouts, where the fragments alone do not settle the question.

Over powers of two the answer comes from the layout's map on bits. Otherwise it comes from one
period: along each dim a swizzled layout repeats itself, moved by a fixed distance, so a box at the
origin shows all that happens. Neither cost grows with the number of tiles.
"""

from collections.abc import Callable, Iterator, Sequence
from math import gcd, lcm, prod
from typing import Any

import numpy as np

from layoutalg.data.boxes import boxes, coordinates
from layoutalg.errors import LayoutError
from layoutalg.layout import Dim, Layout, bounds, extent_of, flat, unravel
from layoutalg.operations.composition import MAX_ENUMERATED, merged
from layoutalg.operations.linear import Span, linear_of
from layoutalg.proofs.search import Coordinate, Search, coordinate_of
from layoutalg.swizzle import AnyLayout, Link, Swizzle, hull, links_of, only_swizzles

_MAX_SOUGHT = 2**14


def all_injective(links: Sequence[Link]) -> bool:
    """Whether no link gives two addresses one image, as a swizzle never does."""
    return all(isinstance(link, Swizzle) or not Search(link).collision() for link in links)


def keeps_runs(links: Sequence[Link], width: int) -> bool:
    """Whether the links only exchange whole, aligned runs of this many addresses."""
    return all(isinstance(link, Swizzle) and (1 << link.base) % width == 0 for link in links)


def difference(a: AnyLayout, b: AnyLayout) -> Coordinate | None:
    if (one := linear_of(a)) and (other := linear_of(b)):
        indices = [0, *(1 << j for j in range(len(one.columns)))]
        return next((unravel(i, a.shape) for i in indices if one.at(i) != other.at(i)), None)
    box = [lcm(p, q) + 1 for p, q in zip(_periods(a), _periods(b), strict=True)]
    return _first_in(a, box, lambda at: a.offset(*at) != b.offset(*at))


def collision(layout: AnyLayout) -> tuple[Coordinate, Coordinate] | None:
    if found := linear_of(layout):
        kernel = Span(found.columns).kernel
        return (unravel(0, layout.shape), unravel(kernel[0], layout.shape)) if kernel else None

    def repeats(at: tuple[Any, ...]) -> Any:
        offsets = np.asarray(layout.offset(*at))
        repeated = np.ones(offsets.shape, bool)
        repeated.flat[np.unique(offsets, return_index=True)[1]] = False
        return repeated

    second = _first_in(layout, layout.shape, repeats)
    return None if second is None else (next(holders(layout, layout.offset(*second))), second)


def broken_vector(layout: AnyLayout, width: int, d: int) -> Coordinate | None:
    """The width divides the dim. The value before the one returned is in its place."""
    if found := linear_of(layout):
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

    box = [lcm(p, width if i == d else 1) + 1 for i, p in enumerate(_periods(layout))]
    return _first_in(layout, box, out_of_place)


def stray(layout: AnyLayout, size: int) -> Coordinate | None:
    """A coordinate whose offset is outside 0 to `size - 1`. The layout may be plain."""
    strided, links = links_of(layout)
    low, high = hull(strided, links)
    if layout.size == 0 or (low >= 0 and high < size):
        return None
    corner = [extent - 1 if (stride < 0) == (low < 0) else 0 for extent, stride in flat(strided)]
    if not 0 <= layout.offset(*coordinate_of(strided, corner)) < size:
        return coordinate_of(strided, corner)
    if found := linear_of(layout):
        highest = Span(found.columns).reduced(found.constant ^ (1 << found.width) - 1)[1]
        return unravel(highest, layout.shape) if found.at(highest) >= size else None
    if layout.size > high - size and high - size < _MAX_SOUGHT and only_swizzles(links):
        return next((at for past in range(size, high + 1) for at in holders(layout, past)), None)
    return _first_in(layout, layout.shape, lambda at: layout.offset(*at) // max(size, 1) != 0)


def holders(layout: AnyLayout, offset: int) -> Iterator[Coordinate]:
    """Coordinates that have this offset: at least two, if there are several. It may be plain."""
    strided, links = links_of(layout)
    if all_injective(links):
        for link in reversed(links):
            if isinstance(link, Swizzle):
                before = [link(offset)] if offset >= 0 else []
            else:
                before = [index for (index,) in holders(link, offset)]
            if not before:
                return
            (offset,) = before
        yield from Search(strided).holders(offset - bounds(strided)[0])
    elif found := linear_of(layout):
        span = Span(found.columns)
        missed, index = span.reduced(offset ^ found.constant)
        if not missed:
            yield from (unravel(index ^ other, layout.shape) for other in (0, *span.kernel))
    else:
        for box in boxes(layout.shape, MAX_ENUMERATED):
            yield from map(tuple, np.argwhere(layout.offset(*coordinates(box)) == offset).tolist())
            _check_listed(layout, layout.size)


def _periods(layout: AnyLayout) -> list[int]:
    """For each dim, a step that changes the offset by the same amount wherever it is taken."""

    def period(dim: Dim, multiple: int) -> int:
        (_, stride), *tile = merged(dim)
        return extent_of(tile) * multiple // gcd(multiple, stride)

    strided, links = links_of(layout)
    step = 1
    for link in reversed(links):
        step = period(link.dims[0], step) if isinstance(link, Layout) else lcm(step, link.period)
    return [period(dim, step) for dim in strided.dims]


def _first_in(
    layout: AnyLayout, box: Sequence[int], wrong: Callable[[tuple[Any, ...]], Any]
) -> Coordinate | None:
    """The first coordinate of a box at the origin that is wrong. Too large a box is only begun."""
    extents = list(map(min, box, layout.shape))
    found = np.asarray(wrong(coordinates(next(boxes(extents, MAX_ENUMERATED)))))
    if found.any():
        return unravel(int(found.argmax()), found.shape)
    _check_listed(layout, prod(extents))
    return None


def _check_listed(layout: AnyLayout, count: int) -> None:
    if count > MAX_ENUMERATED:
        raise LayoutError(
            f"undecided: {layout} calls for listing {count} offsets, and the limit is "
            f"{MAX_ENUMERATED}; ask about one tile"
        )
