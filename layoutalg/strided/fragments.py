"""Fragments: the offsets that they give, and the fragments that give some listed offsets."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from math import isqrt, prod
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from layoutalg.errors import LayoutError

Fragment = tuple[int, int]
"""An `(extent, stride)` pair."""
Dim = tuple[Fragment, ...]
"""The fragments of one logical dim, coarsest first."""

MAX_ENUMERATED = 2**20
"""The most elements that are listed to settle a question that the fragments leave open."""


class Strided(Protocol):
    """A `Layout`, or its `Parts`."""

    @property
    def dims(self) -> tuple[Dim, ...]: ...
    @property
    def base(self) -> int: ...


class Parts(NamedTuple):
    """The fields of a `Layout`."""

    dims: tuple[Dim, ...]
    base: int = 0


def format_layout(layout: Strided) -> str:
    """The Python expression that makes the layout."""
    base = f", base={layout.base}" if layout.base else ""
    return f"Layout({[list(dim) for dim in layout.dims]}{base})"


def extent_of(dim: Iterable[Fragment]) -> int:
    """The logical extent of a list of fragments."""
    return prod([extent for extent, _ in dim])


def shape_of(layout: Strided) -> tuple[int, ...]:
    return tuple(map(extent_of, layout.dims))


def broadcast_zero(shape: Iterable[int]) -> Parts:
    """The layout of this shape whose offsets are all 0. An empty result takes this form."""
    return Parts(tuple(((extent, 0),) for extent in shape))


def flat(layout: Strided) -> Dim:
    """The fragments of all the dims, which are those of the row-major flat index."""
    return sum(layout.dims, ()) or ((1, 0),)


def merge_fragments(dim: Iterable[Fragment]) -> Dim:
    """Drop fragments of extent 1, and join neighbours that continue each other."""
    out: list[Fragment] = []
    for extent, stride in dim:
        if extent > 1:
            if out and out[-1][1] == extent * stride:
                extent *= out.pop()[0]
            out.append((extent, stride))
        elif extent == 0:
            return ((0, 0),)
    return tuple(out) or ((1, 0),)


def unravel(index: int, shape: Sequence[int]) -> tuple[int, ...]:
    """The digits of a row-major flat index."""
    digits = []
    for extent in reversed(shape):
        index, digit = divmod(index, extent)
        digits.append(digit)
    return tuple(reversed(digits))


def offset_along(dim: Dim, index: Any) -> Any:
    """One dim's share of the offset, for an integer or an array of them."""
    total = index * 0
    for extent, stride in reversed(dim):
        if extent > 1:
            index, digit = divmod(index, extent)
            total += digit * stride
    return total


def bounds(layout: Strided) -> tuple[int, int]:
    """The lowest and the highest offset of a layout that is not empty."""
    low = high = layout.base
    for dim in layout.dims:
        for extent, stride in dim:
            if stride < 0:
                low += (extent - 1) * stride
            else:
                high += (extent - 1) * stride
    return low, high


def check_int64(layout: Strided) -> None:
    low, high = bounds(layout)
    if max(-low, high, high - low, *shape_of(layout)) >= 2**63:
        raise LayoutError(
            f"shape {shape_of(layout)} with offsets {low} to {high} does not fit in int64"
        )


def list_offsets(layout: Strided) -> NDArray[np.int64]:
    """Every offset, as an array of the logical shape."""
    shape = shape_of(layout)
    if 0 in shape:
        return np.zeros(shape, np.int64)
    check_int64(layout)
    total = np.array([layout.base], np.int64)
    for extent, stride in reversed([f for f in flat(layout) if f[0] > 1]):
        total = (np.arange(extent)[:, None] * stride + total).reshape(-1)
    return total.reshape(shape)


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
