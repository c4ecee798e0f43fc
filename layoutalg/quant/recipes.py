"""How each scheme chooses a block's scale and rounds its values.

Blocks come as the rows of a float32 array. Each operation rounds to float32, so another order of
operations gives other bits.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from layoutalg.quant import codecs
from layoutalg.quant.codecs import E2M1_MAX, E4M3_MAX, E4M3_MAX_BYTE, LARGEST
from layoutalg.scheme import Scheme

Floats = NDArray[np.float32]

SEARCHED = {
    "ue4m3": ((-2, -1, 1, 2, 3, 4, 5, 6), 1, E4M3_MAX_BYTE),
    "ue8m0": ((-1, 1), 0, 252),  # under 253, the largest code is no float32
}
"""The bytes that are tried around absmax's, and the least and the most that a byte may be."""
_PAST_THE_LARGEST = np.array([0, 0.25, 0.5, 0.75, 1, 1.25, 1.5, 2, 2.5], np.float32)[:, None]
"""How far beyond the largest integer code a block's peak lies, under the float scales tried."""

_TINY = np.finfo(np.float32).smallest_subnormal
_SMALLEST_SCALE = 2.0**-9
_EXPONENT = np.uint32(0x7F800000)
_ONE = np.float32(1).view(np.uint32)
_ROUNDER = np.uint32(22 << 23 | 1 << 22)  # added to a power of two's bits: times 1.5 * 2^22
_SEARCH_VALUES = 2**16


def tensor_scale(scheme: Scheme, amax: np.float32) -> np.float32:
    """The factor that brings the largest block scale, or else code, to the most that it can be."""
    if scheme.tensor_scale is None or amax == 0:
        return np.float32(1)
    if scheme.block_scale is None:
        return np.float32(_integer_step(amax, scheme))
    return max(amax / np.float32(E2M1_MAX * E4M3_MAX), _TINY)


def absmax_scales(
    scheme: Scheme, blocks: Floats, factor: np.float32, scratch: Floats
) -> NDArray[Any]:
    """Each block's scale as it is stored, from its largest magnitude."""
    if scheme.block_scale is None:
        return np.ones(len(blocks), np.float32)
    peaks = np.abs(blocks.reshape(-1), out=scratch[: blocks.size])
    while peaks.size > len(blocks):  # halving is several times faster than max(axis=1)
        peaks = np.maximum(peaks[0::2], peaks[1::2])
    return scales_of_peaks(scheme, peaks, factor)


def scales_of_peaks(scheme: Scheme, peaks: Floats, factor: np.float32) -> NDArray[Any]:
    """Each block's scale as it is stored, given its largest magnitude."""
    if scheme.block_scale is None:
        return np.ones(len(peaks), np.float32)
    if scheme.block_scale == "ue8m0":  # the peak's exponent less 2, which puts it in [4, 8)
        return np.asarray(np.maximum(peaks.view(np.uint32) >> 23, 2) - 2, np.uint8)
    if scheme.block_scale == "f32":
        return np.where(peaks == 0, np.float32(1), _integer_step(peaks, scheme))
    wanted = peaks / (E2M1_MAX * factor)
    wanted[wanted == 0] = 1
    return codecs.encode_e4m3(np.maximum(wanted, _SMALLEST_SCALE))


def tried_scales(scheme: Scheme, first: NDArray[Any]) -> NDArray[Any]:
    """The scales worth trying, a row for each candidate. The first row is `first`, absmax's."""
    if scheme.block_scale is None:
        return first[None]
    if scheme.block_scale == "f32":
        limit = np.float32(LARGEST[scheme.value])
        return np.asarray(np.maximum(first * (limit / (limit + _PAST_THE_LARGEST)), _TINY))
    offsets, least, most = SEARCHED[scheme.block_scale]
    tried = first + np.array((0, *offsets), np.int16)[:, None]
    return np.asarray(tried.clip(least, most), np.uint8)


def search_scales(
    scheme: Scheme, blocks: Floats, first: NDArray[Any], factor: np.float32, weights: Floats | None
) -> NDArray[Any]:
    """The scale byte near `first` with the least squared error. A tie keeps `first`."""
    best, count = first.copy(), _SEARCH_VALUES // scheme.block_size
    for start in range(0, len(blocks), count):
        part = slice(start, start + count)
        # With a block in each column, NumPy's inner loops are long.
        sizes = np.abs(blocks[part].T, order="C")
        by_value = None if weights is None else np.ascontiguousarray(weights[part].T)
        scratch, unit = (
            np.empty((3, *sizes.shape), np.float32),
            steps_of(scheme, first[part], factor),
        )
        lowest = np.full(len(unit), np.inf, np.float32)
        for tried in tried_scales(scheme, first[part]):
            steps = steps_of(scheme, tried, factor)
            error = _squared_error(sizes, steps, by_value, scratch) * (steps / unit) ** 2
            best[part] = np.where(error < lowest, tried, best[part])
            np.fmin(error, lowest, out=lowest)
    return best


def pack_codes(
    scheme: Scheme, blocks: Floats, scales: NDArray[Any], factor: np.float32, scratch: Floats
) -> NDArray[np.uint8]:
    """The nearest codes under these scales, the first of each byte in its lowest bits."""
    steps = steps_of(scheme, scales, factor)[:, None]
    scaled = np.divide(blocks, steps, out=scratch[: blocks.size].reshape(blocks.shape))
    if scheme.value == "e2m1":
        codes = codecs.round_to_e2m1(scaled, signed_zero=scheme.block_scale == "ue8m0")
    else:
        limit = LARGEST[scheme.value]
        codes = np.rint(scaled.clip(-limit, limit, out=scaled)).astype(np.int8).view(np.uint8)
        codes &= 2**scheme.bits - 1
    if scheme.bits == 8:
        return codes
    pairs = codes.view(np.uint16)
    return (pairs | pairs >> 4).astype(np.uint8)


def steps_of(scheme: Scheme, scales: NDArray[Any], factor: np.float32) -> Floats:
    """The multiplier of a code under each scale, which is never zero."""
    return np.asarray(np.maximum(codecs.scale_values(scheme.block_scale, scales) * factor, _TINY))


def _integer_step(peak: Any, scheme: Scheme) -> Any:
    """The step of an integer code: never zero, nor so large that the largest code overflows."""
    limit = np.float32(LARGEST[scheme.value])
    return np.clip(peak / limit, _TINY, np.nextafter(np.finfo(np.float32).max / limit, 0))


def nearest(scheme: Scheme, scaled: Floats, out: Floats, scratch: Floats | None = None) -> Floats:
    """The value of the code nearest to each number, written to `out`."""
    if scheme.value == "e2m1":
        _to_two_bits(scaled, out, np.empty_like(out) if scratch is None else scratch)
    else:
        np.rint(scaled, out=out)
    limit = LARGEST[scheme.value]
    return out.clip(-limit, limit, out=out)


def _to_two_bits(scaled: Floats, out: Floats, scratch: Floats) -> Floats:
    """Round as e2m1 would if it had no largest value.

    e2m1 has two values in each binade from 1 up. Adding 1.5 * 2^22 times a number's binade
    therefore leaves float32 just the bits that e2m1 has, and rounds the rest away.
    """
    binade = np.bitwise_and(scaled.view(np.uint32), _EXPONENT, out=scratch.view(np.uint32))
    np.maximum(binade, _ONE, out=binade)
    binade += _ROUNDER
    np.add(scaled, scratch, out=out)
    out -= scratch
    return out


def _squared_error(sizes: Floats, steps: Floats, weights: Floats | None, scratch: Floats) -> Floats:
    """The squared error of rounding each column's magnitudes to e2m1, counted in steps."""
    scaled = np.divide(sizes, steps, out=scratch[0])
    error = _to_two_bits(scaled, scratch[1], scratch[2])
    np.minimum(error, E2M1_MAX, out=error)
    error -= scaled
    error *= error
    if weights is not None:
        error *= weights
    return np.asarray(error.sum(axis=0))
