"""Fitting fragments to offsets that have been listed."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from math import isqrt

import numpy as np
from numpy.typing import NDArray

from layoutalg.errors import LayoutError
from layoutalg.strided.fragments import Parts, broadcast_zero, list_offsets


def fit_offsets(offsets: NDArray[np.int64], what: str) -> Parts:
    """Find the layout that has exactly these offsets. `what` names them in the error."""
    if offsets.size == 0:
        return broadcast_zero(offsets.shape)
    layout = guess_strides(offsets.shape, lambda index: int(offsets.flat[index]))
    if not np.array_equal(list_offsets(layout), offsets):
        shown = ", ".join(map(str, offsets.flat[:12])) + (", ..." if offsets.size > 12 else "")
        raise LayoutError(
            f"no layout exists for {what}: no strides of shape {offsets.shape} give {shown}"
        )
    return layout


def guess_strides(shape: Sequence[int], offset: Callable[[int], int]) -> Parts:
    """Guess a layout from a few of its offsets. If any layout fits, the guess is the shortest.

    A fragment ends where its stride first fails, and that is at a divisor of its dim.
    """
    base, unit, dims = offset(0), 1, []
    for left in reversed(shape):
        dim: list[tuple[int, int]] = []
        while left > 1:
            stride = offset(unit) - base
            ends = (n for n in divisors(left)[1:-1] if offset(unit * n) != base + n * stride)
            dim.insert(0, (next(ends, left), stride))
            unit, left = unit * dim[0][0], left // dim[0][0]
        dims.append(tuple(dim) or ((1, 0),))
    return Parts(tuple(reversed(dims)), base)


@lru_cache(maxsize=2**12)
def divisors(number: int) -> tuple[int, ...]:
    small = [n for n in range(1, isqrt(number) + 1) if number % n == 0]
    return tuple(sorted({*small, *(number // n for n in small)}))
