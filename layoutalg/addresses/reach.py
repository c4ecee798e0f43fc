"""The coordinates at which a layout reaches an offset, or leaves a range of them.

Each function takes a layout as its strided part and its links, of which a plain layout has none.
"""

from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import Any

import numpy as np

from layoutalg.addresses.linear import Span, linear_of
from layoutalg.addresses.links import Link, Swizzle, apply_links, hull, only_swizzles
from layoutalg.addresses.search import Coordinate, Search, coordinate_of
from layoutalg.errors import LayoutError
from layoutalg.layout import MAX_ENUMERATED, Layout, bounds, flat, unravel
from layoutalg.strided.boxes import boxes, coordinates

_MAX_SOUGHT = 2**14


def all_injective(links: Sequence[Link]) -> bool:
    """Whether no link maps two addresses to one. A swizzle never does."""
    return all(isinstance(link, Swizzle) or not Search(link).collision() for link in links)


def find_stray(strided: Layout, links: Sequence[Link], size: int) -> Coordinate | None:
    """A coordinate whose offset is outside 0 to `size - 1`, if there is one."""
    low, high = hull(strided, links) if strided.size else (0, size - 1)
    if low >= 0 and high < size:
        return None

    def is_outside(at: tuple[Any, ...]) -> Any:
        offset = apply_links(links, strided.offset(*at))
        return (offset < 0) | (offset >= size)

    digits = [extent - 1 if (stride < 0) == (low < 0) else 0 for extent, stride in flat(strided)]
    if is_outside(corner := coordinate_of(strided, digits)):
        return corner
    if found := linear_of(strided, links):
        highest = Span(found.columns).reduce(found.constant ^ (1 << found.width) - 1)[1]
        return unravel(highest, strided.shape) if found.at(highest) >= size else None
    if high - size < min(strided.size, _MAX_SOUGHT) and only_swizzles(links):
        past = range(size, high + 1)
        return next((at for offset in past for at in find_holders(strided, links, offset)), None)
    return find_first(strided, links, strided.shape, is_outside)


def find_holders(strided: Layout, links: Sequence[Link], offset: int) -> Iterator[Coordinate]:
    """Coordinates that have this offset: at least two, if there are several."""
    if all_injective(links):
        for link in reversed(links):
            if isinstance(link, Swizzle):
                before = [link(offset)] if offset >= 0 else []
            else:
                before = [index for (index,) in find_holders(link, (), offset)]
            if not before:
                return
            (offset,) = before
        yield from Search(strided).find_holders(offset - bounds(strided)[0])
    elif found := linear_of(strided, links):
        span = Span(found.columns)
        missed, index = span.reduce(offset ^ found.constant)
        if not missed:
            yield from (unravel(index ^ other, strided.shape) for other in (0, *span.kernel))
    else:
        for box in boxes(strided.shape, MAX_ENUMERATED):
            offsets = apply_links(links, strided.offset(*coordinates(box)))
            yield from map(tuple, np.argwhere(offsets == offset).tolist())
            _check_listed(strided, links, strided.size)


def find_first(
    strided: Layout,
    links: Sequence[Link],
    box: Sequence[int],
    is_wrong: Callable[[tuple[Any, ...]], Any],
) -> Coordinate | None:
    """The first wrong coordinate in a box at the origin.

    Only the start of a large box is searched. If nothing is wrong there, the question is undecided.
    """
    extents = list(map(min, box, strided.shape))
    found = np.asarray(is_wrong(coordinates(next(boxes(extents, MAX_ENUMERATED)))))
    if found.any():
        return unravel(int(found.argmax()), found.shape)
    _check_listed(strided, links, prod(extents))
    return None


def _check_listed(strided: Layout, links: Sequence[Link], count: int) -> None:
    if count > MAX_ENUMERATED:
        raise LayoutError(
            f"undecided: {strided} followed by {list(links)} calls for listing {count} offsets, "
            f"and the limit is {MAX_ENUMERATED}; ask about one tile"
        )
