"""Calling somebody's packer: a function from an array of small integers to the buffer of them."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layoutalg.data.arrays import check_buffer
from layoutalg.errors import LayoutError

MAX_PACKED = 2**26
"""The most values that are sent through a packer."""


def value_type(bits: int) -> np.dtype[Any]:
    """The unsigned integers that a packer gets its values in."""
    if bits not in (1, 2, 4, 8, 16, 32, 64):
        raise LayoutError(f"value_bits is a power of two up to 64, not {bits!r}")
    return np.dtype(f"u{max(bits // 8, 1)}")


def call_packer(packer: Callable[[Any], Any], values: NDArray[Any]) -> NDArray[Any]:
    """Return a copy of the packer's buffer, flat and in the type of the values."""
    buffer = packer(values)
    if not isinstance(buffer, np.ndarray | bytes | bytearray):
        raise LayoutError(f"the packer must return an array or bytes, not {buffer!r:.60}")
    if isinstance(buffer, np.ndarray):
        check_buffer(buffer, "the packer's result")
    raw = buffer.tobytes() if isinstance(buffer, np.ndarray) else bytes(buffer)
    return np.frombuffer(raw, values.dtype, len(raw) // values.itemsize)
