"""The types of codes and scales. Encoding rounds to nearest, ties to even, and saturates."""

from itertools import pairwise
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, NDArray

from layoutalg.errors import QuantizationError

__all__ = ["decode_e2m1", "decode_e4m3", "encode_e2m1", "encode_e4m3"]

_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
E2M1 = np.array([*_MAGNITUDES, *(-value for value in _MAGNITUDES)], np.float32)
E4M3 = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
E2M1_MAX = 6.0
E4M3_MAX = 448.0
E4M3_MAX_BYTE = 0x7E

VALUES = {
    "e2m1": E2M1,
    "int4": np.r_[0:8, -8:0].astype(np.float32),
    "int8": np.r_[0:128, -128:0].astype(np.float32),
}
"""The number that each code stands for."""
LARGEST = {"e2m1": E2M1_MAX, "int4": 7.0, "int8": 127.0}
SCALES = {
    "ue4m3": E4M3[: E4M3_MAX_BYTE + 1],
    "ue8m0": np.ldexp(np.float32(1), np.arange(255, dtype=np.int32) - 127),
}
"""The number that each scale byte stands for. The bytes past the end are NaN or negative."""


def encode_e2m1(values: ArrayLike) -> NDArray[np.uint8]:
    """The 4-bit code of each value, taken as float32. Bit 3 is set for values below zero.

    >>> encode_e2m1([0.25, 0.75, 5.0, -100.0])
    array([ 0,  2,  6, 15], dtype=uint8)
    """
    return round_to_e2m1(_to_float32(values))


def decode_e2m1(codes: ArrayLike) -> NDArray[np.float32]:
    """The value of each 4-bit code."""
    return _look_up(E2M1, codes)


def encode_e4m3(values: ArrayLike) -> NDArray[np.uint8]:
    """The float8 e4m3fn byte of each value, taken as float32.

    >>> [hex(byte) for byte in encode_e4m3([1.0, 2.0**-9, 1e6])]
    ['0x38', '0x1', '0x7e']
    """
    capped = np.asarray(_to_float32(values).clip(-E4M3_MAX, E4M3_MAX))
    return capped.astype(ml_dtypes.float8_e4m3fn).view(np.uint8)


def decode_e4m3(codes: ArrayLike) -> NDArray[np.float32]:
    """The value of each byte. 0x7F and 0xFF are NaN."""
    return _look_up(E4M3, codes)


def scale_values(kind: str | None, stored: NDArray[Any]) -> NDArray[np.float32]:
    """Checked block scales as numbers. Those that are not bytes are float32 already."""
    return SCALES[kind].take(stored) if kind in SCALES else stored


def round_to_e2m1(scratch: NDArray[np.float32], *, signed_zero: bool = False) -> NDArray[np.uint8]:
    """`encode_e2m1` for an array that holds no NaN, and that may be overwritten."""
    codes = np.asarray(np.signbit(scratch) if signed_zero else scratch < 0).view(np.uint8)
    codes *= 8
    np.abs(scratch, out=scratch)
    for below, (low, high) in enumerate(pairwise(_MAGNITUDES)):
        passes = np.greater_equal if below % 2 else np.greater  # a tie goes to the even code
        codes += passes(scratch, (low + high) / 2).view(np.uint8)
    return codes


def _to_float32(values: ArrayLike) -> NDArray[np.float32]:
    with np.errstate(over="ignore"):
        numbers = np.array(values, np.float32)
    if np.isnan(numbers).any():
        raise QuantizationError(f"cannot encode the NaN at {first_where(np.isnan(numbers))}")
    return numbers


def _look_up(table: NDArray[np.float32], given: ArrayLike) -> NDArray[np.float32]:
    codes = np.asarray(given)
    if codes.dtype.kind not in "iu" or ((codes < 0) | (codes >= table.size)).any():
        raise QuantizationError(f"codes must be integers from 0 to {table.size - 1}")
    return table.take(codes)


def first_where(mask: NDArray[Any]) -> tuple[int, ...]:
    """The coordinate of the first true element."""
    return tuple(int(i) for i in np.unravel_index(mask.argmax(), mask.shape))
