"""Facts about layouts, proved from their fragments: the cost does not grow with their size."""

from collections.abc import Sequence
from itertools import accumulate, chain
from math import gcd

from layoutalg.algebra import coalesce, merged
from layoutalg.errors import LayoutError
from layoutalg.layout import Fragment, Layout, bounds

SEARCH_BUDGET = 200_000
"""The most steps spent on an injectivity that the strides do not settle at once."""


def same_addresses(a: Layout, b: Layout) -> bool:
    """Whether the two have one shape, and the same offset at every coordinate.

    >>> same_addresses(Layout([[(2, 4), (4, 1)]]), Layout([[(8, 1)]]))
    True
    """
    return a.shape == b.shape and (a.size == 0 or coalesce(a) == coalesce(b))


def is_contiguous(layout: Layout) -> bool:
    """Whether every offset from 0 to `size - 1` occurs exactly once, in any order.

    >>> is_contiguous(Layout([[(2, 1)], [(3, 2)]])), is_contiguous(Layout([[(2, 4)], [(3, 1)]]))
    (True, False)
    """
    if layout.size == 0:
        return True
    covered = 1
    for stride, extent in sorted((abs(s), e) for dim in layout.dims for e, s in dim if e > 1):
        if stride != covered:
            return False
        covered *= extent
    return bounds(layout)[0] == 0


def is_injective(layout: Layout) -> bool:
    """Whether no two coordinates share an offset.

    The question is NP-hard in general: past `SEARCH_BUDGET` steps it raises instead of guessing.

    >>> is_injective(Layout([[(2, 3)], [(3, 2)]])), is_injective(Layout([[(3, 3)], [(4, 2)]]))
    (True, False)
    """
    return layout.size == 0 or _cancelling_digits(list(chain(*layout.dims))) is None


def widest_vector(layout: Layout) -> int:
    """The most values along the last dim that one aligned access can take.

    The last dim is whole runs of that many values. Each run has consecutive offsets and starts at
    a multiple of its length. Every divisor of the result has the same property.
    """
    *outer, (run, step) = merged(layout.dims[-1])
    if step != 1:
        return 1
    others = [s for dim in (*layout.dims[:-1], outer) for e, s in dim if e > 1]
    return gcd(run, layout.base, *others)


def _cancelling_digits(fragments: Sequence[Fragment]) -> list[int] | None:
    """A change of each fragment's digit, not all zero, that leaves the offset as it was."""
    changes = [0] * len(fragments)
    moving = sorted((abs(s), e - 1, i) for i, (e, s) in enumerate(fragments) if e > 1)
    if moving and moving[0][0] == 0:
        changes[moving[0][2]] = 1
        return changes
    reach = [0, *accumulate(stride * most for stride, most, _ in moving)]
    common = [0, *accumulate((stride for stride, _, _ in moving), gcd)]
    steps = 0

    def reaches(level: int, target: int, least: int) -> bool:
        """Whether the fragments up to `level` can add up to `target`, its change from `least`."""
        nonlocal steps
        stride, most, i = moving[level]
        low = max(least, -((reach[level] - target) // stride))
        high = min(most, (target + reach[level]) // stride)
        if low > high or target % common[level + 1]:
            return False
        # What is left must be a multiple of the finer strides' gcd.
        period = max(common[level] // common[level + 1], 1)
        wanted = target // common[level + 1] * pow(stride // common[level + 1], -1, period)
        for change in range(low + (wanted - low) % period, high + 1, period):
            steps += 1
            if steps > SEARCH_BUDGET:
                raise LayoutError(
                    f"undecided: {SEARCH_BUDGET} steps neither found nor ruled out "
                    f"a collision among the fragments {list(fragments)}"
                )
            if level == 0 or reaches(level - 1, target - change * stride, -moving[level - 1][1]):
                changes[i] = change if fragments[i][1] > 0 else -change
                return True
        return False

    return changes if any(reaches(top, 0, 1) for top in range(len(moving))) else None
