"""Walking a shape a box at a time, so that scratch memory stays small."""

from collections.abc import Iterator, Sequence
from math import prod

import numpy as np
from numpy.typing import NDArray

from layoutalg.strided.fragments import unravel

Box = tuple[slice, ...]


def boxes(shape: Sequence[int], limit: int) -> Iterator[Box]:
    """Cover `shape` in row-major order with boxes of at most `limit` elements."""
    if 0 in shape:
        return
    if not shape:
        yield ()
        return
    cut = next(d for d in range(len(shape)) if prod(shape[d + 1 :]) <= limit)
    step = limit // prod(shape[cut + 1 :])
    whole = [slice(0, extent) for extent in shape[cut + 1 :]]
    for flat in range(prod(shape[:cut])):
        outer = unravel(flat, shape[:cut])
        for start in range(0, shape[cut], step):
            part = slice(start, min(start + step, shape[cut]))
            yield (*(slice(i, i + 1) for i in outer), part, *whole)


def coordinates(box: Sequence[slice | range]) -> tuple[NDArray[np.int64], ...]:
    """One array for each dim, which broadcast to every coordinate of the box."""
    return np.ix_(*(np.arange(part.start, part.stop, part.step) for part in box))
