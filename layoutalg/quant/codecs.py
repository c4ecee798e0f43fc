"""The types of codes and of block scales, with one record for each.

Encoding rounds to nearest, ties to even, and saturates. Each operation rounds to float32, so
another order of operations gives other bits.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, NDArray

from layoutalg.errors import QuantizationError

__all__ = ["decode_e2m1", "decode_e4m3", "encode_e2m1", "encode_e4m3"]

Floats = NDArray[np.float32]

_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
E2M1 = np.array([*_MAGNITUDES, *(-value for value in _MAGNITUDES)], np.float32)
E4M3 = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
E4M3_MAX_BYTE = 0x7E
TINY = np.finfo(np.float32).smallest_subnormal

_EXPONENT = np.uint32(0x7F800000)
_ONE = np.float32(1).view(np.uint32)
_ROUNDER = np.uint32(22 << 23 | 1 << 22)  # added to a power of two's bits: times 1.5 * 2^22
_PAST_THE_LARGEST = np.array([0, 0.25, 0.5, 0.75, 1, 1.25, 1.5, 2, 2.5], np.float32)[:, None]
"""The distance from the largest code up to a block's peak, under each float32 scale tried."""


class CodeType(NamedTuple):
    """A type of code. `scheme.BITS` has its width."""

    values: Floats
    """The number that each code stands for."""
    round: Callable[[Floats, Floats], object]
    """Rounds its first array into its second, as if the type had no largest value."""
    encode: Callable[[Floats, bool], NDArray[np.uint8]]
    """Gives the nearest codes, and overwrites the array. The flag keeps the sign of -0."""


class ScaleType(NamedTuple):
    """A type of block scale. Its functions take the largest code as their second argument."""

    number_type: type[np.generic]
    values: Floats | None
    """For a scale that is stored as a byte, its number. Later bytes are NaN or negative."""
    choose: Callable[[Floats, np.float32, np.float32], NDArray[Any]]
    """Gives absmax's stored scales for the blocks' peaks, under a tensor scale."""
    list_tried: Callable[[NDArray[Any], np.float32], NDArray[Any]]
    """Gives the scales worth trying around absmax's, a row for each. Absmax's come first."""


def encode_e2m1(values: ArrayLike) -> NDArray[np.uint8]:
    """The 4-bit code of each value, taken as float32. Bit 3 is set for values below zero.

    >>> encode_e2m1([0.25, 0.75, 5.0, -100.0])
    array([ 0,  2,  6, 15], dtype=uint8)
    """
    return _encode_e2m1(_to_float32(values), False)


def decode_e2m1(codes: ArrayLike) -> Floats:
    """The value of each 4-bit code."""
    return _look_up(E2M1, codes)


def encode_e4m3(values: ArrayLike) -> NDArray[np.uint8]:
    """The float8 e4m3fn byte of each value, taken as float32.

    >>> [hex(byte) for byte in encode_e4m3([1.0, 2.0**-9, 1e6])]
    ['0x38', '0x1', '0x7e']
    """
    capped = np.asarray(_to_float32(values).clip(-E4M3[E4M3_MAX_BYTE], E4M3[E4M3_MAX_BYTE]))
    return capped.astype(ml_dtypes.float8_e4m3fn).view(np.uint8)


def decode_e4m3(codes: ArrayLike) -> Floats:
    """The value of each byte. 0x7F and 0xFF are NaN."""
    return _look_up(E4M3, codes)


def scale_values(kind: str | None, stored: NDArray[Any]) -> Floats:
    """Checked block scales as numbers. A scale that is no byte is a float32 already."""
    return SCALES[kind].take(stored) if kind in SCALES else stored


def _encode_e2m1(scratch: Floats, signed_zero: bool) -> NDArray[np.uint8]:
    codes = np.asarray(np.signbit(scratch) if signed_zero else scratch < 0).view(np.uint8)
    codes *= 8
    np.abs(scratch, out=scratch)
    for below, (low, high) in enumerate(pairwise(_MAGNITUDES)):
        passes = np.greater_equal if below % 2 else np.greater  # a tie goes to the even code
        codes += passes(scratch, (low + high) / 2).view(np.uint8)
    return codes


def _round_e2m1(scaled: Floats, out: Floats) -> None:
    """Add and subtract 1.5 * 2^22 times each number's binade.

    That leaves float32 just the two values that e2m1 has in each binade from 1 up.
    """
    binade = scaled.view(np.uint32) & _EXPONENT
    np.maximum(binade, _ONE, out=binade)
    binade += _ROUNDER
    np.add(scaled, binade.view(np.float32), out=out)
    out -= binade.view(np.float32)


def _define_integers(bits: int) -> CodeType:
    """Two's complement, of which encoding leaves the lowest number unused."""
    largest = 2 ** (bits - 1) - 1

    def encode(scratch: Floats, _: bool) -> NDArray[np.uint8]:
        nearest = np.rint(scratch.clip(-largest, largest, out=scratch), out=scratch)
        return nearest.astype(np.int8).view(np.uint8) & np.uint8(2**bits - 1)

    return CodeType(np.r_[0 : largest + 1, -largest - 1 : 0].astype(np.float32), np.rint, encode)


def _choose_e4m3(peaks: Floats, largest: np.float32, factor: np.float32) -> NDArray[Any]:
    wanted = peaks / (largest * factor)
    return encode_e4m3(np.where(wanted == 0, 1, np.maximum(wanted, E4M3[1])))


def _choose_e8m0(peaks: Floats, largest: np.float32, _: np.float32) -> NDArray[Any]:
    """The power of two that puts the peak in the largest code's binade."""
    binade = int(np.log2(largest))
    return np.asarray(np.maximum(peaks.view(np.uint32) >> 23, binade) - binade, np.uint8)


def _choose_float32(peaks: Floats, largest: np.float32, _: np.float32) -> NDArray[Any]:
    """The scale is never zero, nor so large that the largest code overflows."""
    most = np.nextafter(np.finfo(np.float32).max / largest, 0)
    return np.where(peaks == 0, np.float32(1), np.clip(peaks / largest, TINY, most))


def _list_bytes(first: NDArray[Any], changes: list[int], least: int, most: int) -> NDArray[Any]:
    return np.asarray((first + np.array(changes, np.int16)[:, None]).clip(least, most), np.uint8)


def _to_float32(values: ArrayLike) -> Floats:
    with np.errstate(over="ignore"):
        numbers = np.array(values, np.float32)
    if np.isnan(numbers).any():
        raise QuantizationError(f"cannot encode the NaN at {first_where(np.isnan(numbers))}")
    return numbers


def _look_up(table: Floats, given: ArrayLike) -> Floats:
    codes = np.asarray(given)
    if codes.dtype.kind not in "iu" or ((codes < 0) | (codes >= table.size)).any():
        raise QuantizationError(f"codes must be integers from 0 to {table.size - 1}")
    return table.take(codes)


def first_where(mask: NDArray[Any]) -> tuple[int, ...]:
    """The coordinate of the first true element."""
    return tuple(int(i) for i in np.unravel_index(mask.argmax(), mask.shape))


CODE_TYPES = {
    "e2m1": CodeType(E2M1, _round_e2m1, _encode_e2m1),
    "int4": _define_integers(4),
    "int8": _define_integers(8),
}
SCALE_TYPES = {
    "ue4m3": ScaleType(
        ml_dtypes.float8_e4m3fn,
        E4M3[: E4M3_MAX_BYTE + 1],
        _choose_e4m3,
        lambda first, _: _list_bytes(first, [0, -2, -1, 1, 2, 3, 4, 5, 6], 1, E4M3_MAX_BYTE),
    ),
    "ue8m0": ScaleType(
        ml_dtypes.float8_e8m0fnu,
        np.ldexp(np.float32(1), np.arange(255, dtype=np.int32) - 127),
        _choose_e8m0,
        lambda first, _: _list_bytes(first, [0, -1, 1], 0, 252),  # 253 overflows the largest code
    ),
    "f32": ScaleType(
        np.float32,
        None,
        _choose_float32,
        lambda first, largest: np.maximum(first * (largest / (largest + _PAST_THE_LARGEST)), TINY),
    ),
    None: ScaleType(
        np.float32, None, lambda peaks, *_: np.ones_like(peaks), lambda first, _: first[None]
    ),
}

# Columns of those records.
VALUES = {name: kind.values for name, kind in CODE_TYPES.items()}
LARGEST = {name: float(values.max()) for name, values in VALUES.items()}
SCALES = {name: kind.values for name, kind in SCALE_TYPES.items() if kind.values is not None}
