"""Fitting fragments to offsets that have been listed."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from math import isqrt

import numpy as np
from numpy.typing import NDArray

from layoutalg.errors import LayoutError
from layoutalg.layout import Layout


def fitted(offsets: NDArray[np.int64], what: str) -> Layout:
    """The layout that has exactly these offsets, or an error that says that `what` is none."""
    if offsets.size == 0:
        return Layout([[(extent, 0)] for extent in offsets.shape])
    layout = strides_of(offsets.shape, lambda index: int(offsets.flat[index]))
    if not np.array_equal(layout.offsets(), offsets):
        shown = ", ".join(map(str, offsets.flat[:12])) + (", ..." if offsets.size > 12 else "")
        raise LayoutError(
            f"no layout exists for {what}: no strides of shape {offsets.shape} give {shown}"
        )
    return layout


def strides_of(shape: Sequence[int], offset: Callable[[int], int]) -> Layout:
    """The shortest layout with these offsets, if there is any. Otherwise some layout of the shape.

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
        dims.append(dim or [(1, 0)])
    return Layout(reversed(dims), base=base)


@lru_cache(maxsize=2**12)
def divisors(number: int) -> tuple[int, ...]:
    small = [n for n in range(1, isqrt(number) + 1) if number % n == 0]
    return tuple(sorted({*small, *(number // n for n in small)}))
