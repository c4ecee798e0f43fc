"""The coordinates at which a layout reaches an offset, or leaves a range of them.

Finding the digits that add up to an offset is subset sum, so the search has a budget. A function
here takes a layout as its strided part and its links, of which a plain layout has none.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from math import gcd, prod
from typing import Any

import numpy as np

from layoutalg.addresses.linear import Span, linear_of
from layoutalg.addresses.links import Link, Swizzle, apply_links, hull, only_swizzles
from layoutalg.errors import LayoutError
from layoutalg.layout import MAX_ENUMERATED, Layout, bounds, flat, unravel
from layoutalg.strided.boxes import boxes, coordinates

BUDGET = 200_000
"""The most steps of one search."""
MAX_FRAGMENTS = 256
"""The most fragments that a search goes through."""
_MAX_SOUGHT = 2**14

Coordinate = tuple[int, ...]


class Search:
    """Digits of a layout's fragments, tried from the largest stride down.

    A digit is tried only if the smaller strides can reach what is left and their gcd divides it.
    Where each stride exceeds the reach of the smaller ones, that leaves at most one choice.
    """

    def __init__(self, layout: Layout) -> None:
        self._layout, self._fragments = layout, flat(layout)
        self._moving = sorted(
            (abs(stride), extent - 1, i)
            for i, (extent, stride) in enumerate(self._fragments)
            if extent > 1 and stride
        )
        self._idle = [i for i, (e, stride) in enumerate(self._fragments) if e > 1 and not stride]
        self._reach = [0, *accumulate(stride * most for stride, most, _ in self._moving)]
        self._common = [0, *accumulate((stride for stride, _, _ in self._moving), gcd)]
        self._steps = 0

    def collision(self) -> tuple[Coordinate, Coordinate] | None:
        """Two coordinates with one offset, the smaller first."""
        if self._idle:
            return self._build_coordinate({}), self._build_coordinate({self._idle[-1]: 1})
        for top in range(len(self._moving)):
            for changes in self._find_sums(top, 0, signed=True, least=1):
                signed = {i: c if self._fragments[i][1] > 0 else -c for i, c in changes.items()}
                one = self._build_coordinate({i: c for i, c in signed.items() if c > 0})
                other = self._build_coordinate({i: -c for i, c in signed.items() if c < 0})
                return min(one, other), max(one, other)
        return None

    def find_holders(self, distance: int) -> Iterator[Coordinate]:
        """Coordinates `distance` above the lowest offset: at least two, if there are several."""
        for digits in self._find_sums(len(self._moving) - 1, distance, signed=False):
            for _, most, i in self._moving:
                if self._fragments[i][1] < 0:
                    digits[i] = most - digits[i]
            yield self._build_coordinate(digits)
            if self._idle:
                yield self._build_coordinate({**digits, self._idle[-1]: 1})

    def _find_sums(
        self, level: int, target: int, *, signed: bool, least: int | None = None
    ) -> Iterator[dict[int, int]]:
        """Digits up to `level` that add up to `target`. Signed ones are differences of digits."""
        if level < 0:
            if target == 0:
                yield {}
            return
        stride, most, i = self._moving[level]
        reach, common = self._reach[level], self._common[level + 1]
        low = max(least or (-most if signed else 0), -((reach - target) // stride))
        high = min(most, (target + (reach if signed else 0)) // stride)
        if low > high or target % common:
            return
        period = max(self._common[level] // common, 1)
        wanted = target // common * pow(stride // common, -1, period)
        for digit in range(low + (wanted - low) % period, high + 1, period):
            self._steps += 1
            if self._steps > BUDGET or level >= MAX_FRAGMENTS:
                raise LayoutError(
                    f"undecided: searching the offsets of {self._layout} would take more than "
                    f"{BUDGET} steps or {MAX_FRAGMENTS} fragments"
                )
            for digits in self._find_sums(level - 1, target - digit * stride, signed=signed):
                yield {**digits, i: digit}

    def _build_coordinate(self, digits: dict[int, int]) -> Coordinate:
        return _join_digits(self._layout, [digits.get(i, 0) for i in range(len(self._fragments))])


def _join_digits(layout: Layout, digits: Sequence[int]) -> Coordinate:
    """The coordinate that has these digits, one for each fragment."""
    index = 0
    for digit, (extent, _) in zip(digits, flat(layout), strict=True):
        index = index * extent + digit
    return unravel(index, layout.shape)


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
    if is_outside(corner := _join_digits(strided, digits)):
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
