"""Choosing the scales of blocks and rounding their values, in any scheme.

Blocks come as the rows of a float32 array. A *step* is the multiplier of a block's codes: its
scale times the tensor scale, which is called `factor` here.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from layoutalg.quant.codecs import (
    CODE_TYPES,
    LARGEST,
    SCALE_TYPES,
    SCALES,
    TINY,
    Floats,
    scale_values,
)
from layoutalg.scheme import Scheme

SEARCHED = SCALES.keys()
"""The types of block scale that the method "search" takes."""

_SEARCH_VALUES = 2**16


def tensor_scale(scheme: Scheme, amax: np.float32) -> np.float32:
    """The factor that brings the largest block scale, or else code, to the most that it can be."""
    largest = np.float32(LARGEST[scheme.value])
    if scheme.tensor_scale is None or amax == 0:
        return np.float32(1)
    if scheme.block_scale is None:
        return np.float32(SCALE_TYPES["f32"].choose(np.asarray(amax), largest, np.float32(1)))
    return np.float32(max(amax / (largest * SCALES[scheme.block_scale][-1]), TINY))


def choose_scales(scheme: Scheme, peaks: Floats, factor: np.float32) -> NDArray[Any]:
    """Absmax's scale for each block as it is stored, given the block's largest magnitude."""
    return SCALE_TYPES[scheme.block_scale].choose(peaks, np.float32(LARGEST[scheme.value]), factor)


def list_tried_scales(scheme: Scheme, first: NDArray[Any]) -> NDArray[Any]:
    """The scales worth trying, a row for each candidate. The first row is `first`, absmax's."""
    return SCALE_TYPES[scheme.block_scale].list_tried(first, np.float32(LARGEST[scheme.value]))


def find_peaks(blocks: Floats) -> Floats:
    """The largest magnitude of each block."""
    peaks = np.abs(blocks.reshape(-1))
    while peaks.size > len(blocks):  # halving is several times faster than max(axis=1)
        peaks = np.maximum(peaks[0::2], peaks[1::2])
    return peaks


def search_scales(
    scheme: Scheme, blocks: Floats, first: NDArray[Any], factor: np.float32, weights: Floats | None
) -> NDArray[Any]:
    """The scale near `first` with the least squared error. A tie keeps `first`."""
    best, count = first.copy(), _SEARCH_VALUES // scheme.block_size
    for start in range(0, len(blocks), count):
        part = slice(start, start + count)
        # With a block in each column, NumPy's inner loops are long.
        sizes, unit = np.abs(blocks[part].T, order="C"), steps_of(scheme, first[part], factor)
        by_value = None if weights is None else np.ascontiguousarray(weights[part].T)
        scaled, squares = np.empty((2, *sizes.shape), np.float32)
        lowest = np.full(len(unit), np.inf, np.float32)
        for tried in list_tried_scales(scheme, first[part]):
            steps = steps_of(scheme, tried, factor)
            round_values(scheme, np.divide(sizes, steps, out=scaled), squares)
            squares -= scaled
            squares *= squares
            if by_value is not None:
                squares *= by_value
            error = squares.sum(axis=0) * (steps / unit) ** 2
            best[part] = np.where(error < lowest, tried, best[part])
            np.fmin(error, lowest, out=lowest)
    return best


def pack_codes(
    scheme: Scheme, blocks: Floats, scales: NDArray[Any], factor: np.float32
) -> NDArray[np.uint8]:
    """The nearest codes under these scales, the first of each byte in its lowest bits."""
    scaled = blocks / steps_of(scheme, scales, factor)[:, None]
    signed_zero = scheme.name == "mxfp4"  # as in torchao; ModelOpt's NVFP4 drops the sign
    codes = CODE_TYPES[scheme.value].encode(scaled, signed_zero)
    if scheme.bits == 8:
        return codes
    pairs = codes.view(np.uint16)
    return (pairs | pairs >> 4).astype(np.uint8)


def steps_of(scheme: Scheme, scales: NDArray[Any], factor: np.float32) -> Floats:
    """The step under each stored scale, which is never zero."""
    return np.asarray(np.maximum(scale_values(scheme.block_scale, scales) * factor, TINY))


def round_values(scheme: Scheme, scaled: Floats, out: Floats) -> Floats:
    """Write the value of the code nearest to each number to `out`, and return it."""
    CODE_TYPES[scheme.value].round(scaled, out)
    return out.clip(-LARGEST[scheme.value], LARGEST[scheme.value], out=out)
