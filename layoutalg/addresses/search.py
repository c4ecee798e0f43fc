"""Finding the digits that add up to an offset. That is subset sum, so the search has a budget."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from math import gcd

from layoutalg.errors import LayoutError
from layoutalg.layout import Layout, flat, unravel

BUDGET = 200_000
"""The most steps of one search."""
MAX_FRAGMENTS = 256
"""The most fragments that a search goes through."""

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
        return coordinate_of(self._layout, [digits.get(i, 0) for i in range(len(self._fragments))])


def coordinate_of(layout: Layout, digits: Sequence[int]) -> Coordinate:
    """The coordinate that has these digits, one for each fragment."""
    index = 0
    for digit, (extent, _) in zip(digits, flat(layout), strict=True):
        index = index * extent + digit
    return unravel(index, layout.shape)
