"""Arrays with an entry for each thread, and the helpers that every part of the emulator shares."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Mask = NDArray[np.bool_] | None
"""The threads that run an instruction. None stands for all that are alive."""
Part = Array | slice
"""Some of the threads that run an instruction."""
LANES = 32
"""The threads of a warp."""


def ballot(threads: Array) -> Array:
    """For each thread, the lanes of its warp that are set, as bits."""
    return np.packbits(threads, bitorder="little").view(np.uint32).repeat(LANES)


def by_lane(values: Array) -> Array:
    """For each thread, the values of its warp's lanes."""
    return values.reshape(-1, LANES).repeat(LANES, axis=0)


def find_alike(values: Array) -> Array:
    """For each thread, the lanes of its warp that hold the same value, as bits."""
    return np.packbits(by_lane(values) == values[:, None], bitorder="little").view(np.uint32)


def distinct(values: Array) -> list[int]:
    """The different values, in order. There are seldom many, and `np.unique` is slow to start."""
    changes = values[1:][values[1:] != values[:-1]]
    return sorted({*values[:1].tolist(), *changes.tolist()})


def lowest_lane(lanes: Array) -> Array:
    """The index of the lowest bit that is set in each mask of lanes."""
    return np.asarray(np.bitwise_count((lanes & -lanes) - 1))
