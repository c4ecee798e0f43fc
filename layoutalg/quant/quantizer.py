"""Floats to NVFP4."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, NDArray

from layoutalg.boxes import Box, boxes
from layoutalg.errors import QuantizationError, integer
from layoutalg.quant import codecs
from layoutalg.quant.blocks import BOX_BLOCKS, Blocks, in_blocks, in_rows, in_values
from layoutalg.quant.placement import DeviceError, is_on_gpu
from layoutalg.quant.tensor import QuantizedTensor, with_buffers
from layoutalg.scheme import BLOCK, Scheme

_FLOATS = (np.float16, ml_dtypes.bfloat16, np.float32, np.float64)
_TINY = np.finfo(np.float32).smallest_subnormal
_SMALLEST_SCALE = 2.0**-9


def quantize(
    w: ArrayLike,
    scheme: str | Scheme = "nvfp4",
    method: str = "absmax",
    axis: int = -1,
    *,
    pad: bool = False,
) -> QuantizedTensor:
    """Quantize `w` in rows order, with blocks of 16 along `axis` and one tensor scale.

    "absmax" maps each block's largest magnitude to 6, and gives the codes and scales of NVIDIA's
    ModelOpt. `pad=True` fills a last partial block with zeros; the logical shape stays.

    >>> q = quantize(np.linspace(-6, 6, 32).reshape(2, 16))
    >>> q, q.packed.shape, q.scales.shape
    (<QuantizedTensor nvfp4 shape=(2, 16) axis=1 tile=None device=cpu>, (2, 8), (2, 1))
    """
    if str(scheme) != "nvfp4":
        raise QuantizationError(f"unknown scheme {scheme!r}; the schemes are: 'nvfp4'")
    if method != "absmax":
        raise QuantizationError(f"unknown method {method!r}; the methods are: 'absmax'")
    if is_on_gpu(w):
        raise DeviceError("layoutalg quantizes on the host; on the GPU, use refkernels.quantize")
    values = np.asarray(w)
    axis = checked_axis(values, axis, pad)
    lines = np.moveaxis(values, axis, -1)
    order = in_rows(lines.shape)
    packed, scale_layout = np.empty(order.packed_shape, np.uint8), order.scale_layout
    stored = Blocks(packed, order.layout, np.empty(scale_layout.shape, np.uint8), scale_layout)
    scratch = np.empty((2, min(stored.scales.size, BOX_BLOCKS) * BLOCK), np.float32)
    tensor_scale = _tensor_scale(lines, axis, scratch[0])
    for box in boxes(stored.scales.shape, BOX_BLOCKS):
        codes, scales = _absmax(_as_blocks(lines, box, scratch[0]), tensor_scale, scratch[1])
        target = stored.packed.view(np.uint64)[box]
        target[...] = _pack(codes).reshape(target.shape)
        stored.scales[box] = scales.reshape(target.shape)
    return with_buffers(stored, values.shape, axis, np.array(tensor_scale))


def checked_axis(values: Any, axis: int, pad: bool) -> int:
    """Refuse what cannot be quantized, whatever it holds. Returns the axis, counted from 0."""
    if values.dtype.type not in _FLOATS:
        raise QuantizationError(
            f"cannot quantize {values.dtype}: pass float32, float16, bfloat16 or float64, "
            "for example w.astype(numpy.float32)"
        )
    if not -values.ndim <= integer(axis, "axis") < values.ndim:
        raise QuantizationError(f"axis {axis} is not a dim of shape {values.shape}")
    axis = int(axis % values.ndim)
    k = values.shape[axis]
    if k % BLOCK and not pad:
        raise QuantizationError(
            f"k={k} is not a multiple of the {BLOCK}-value block; "
            f"pad to {k + -k % BLOCK} or pass pad=True"
        )
    return int(axis)


def _as_blocks(lines: NDArray[Any], box: Box, scratch: NDArray[np.float32]) -> NDArray[np.float32]:
    """The box as contiguous float32, filled with zeros to whole blocks. Do not write to it."""
    part = lines[in_values(box)]
    k = part.shape[-1]
    if part.dtype == np.float32 and part.flags.c_contiguous and k % BLOCK == 0:
        return part
    if abs(part.strides[-1]) > part.itemsize:  # gather in memory order, and transpose in cache
        part = part.copy(order="K")
    width = k + -k % BLOCK
    whole = scratch[: part.size // k * width].reshape(*part.shape[:-1], width)
    with np.errstate(over="ignore"):
        whole[..., :k] = part
    whole[..., k:] = 0
    return whole


def _tensor_scale(lines: NDArray[Any], axis: int, scratch: NDArray[np.float32]) -> np.float32:
    """The factor that brings the largest block scale to 448. Refuses what is not finite."""
    largest = np.float32(0)
    for box in boxes(in_blocks(lines.shape), BOX_BLOCKS):
        part = _as_blocks(lines, box, scratch)
        peak = np.maximum(part.max(), -part.min())
        if not np.isfinite(peak):
            inside = codecs.first_where(~np.isfinite(part))
            at = [s.start + i for s, i in zip(in_values(box), inside, strict=True)]
            value = lines[tuple(at)]
            at.insert(axis, at.pop())
            raise QuantizationError(
                f"cannot quantize {value} at position {tuple(at)}: values must be finite in float32"
            )
        largest = max(largest, peak)
    if largest == 0:
        return np.float32(1)
    return max(largest / np.float32(codecs.E2M1_MAX * codecs.E4M3_MAX), _TINY)


def _absmax(
    values: NDArray[np.float32], tensor_scale: np.float32, scratch: NDArray[np.float32]
) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """The codes and scale bytes of whole blocks. Another order of operations gives other bits."""
    by_block = values.reshape(-1, BLOCK)
    scratch = scratch[: values.size]
    peaks = np.abs(values.reshape(-1), out=scratch)
    while peaks.size > len(by_block):  # halving is several times faster than max(axis=1)
        peaks = np.maximum(peaks[0::2], peaks[1::2])
    wanted = peaks / (codecs.E2M1_MAX * tensor_scale)
    wanted[wanted == 0] = 1
    scales = codecs.encode_e4m3(np.maximum(wanted, _SMALLEST_SCALE))
    steps = np.maximum(codecs.E4M3.take(scales) * tensor_scale, _TINY)
    scaled = np.divide(by_block, steps[:, None], out=scratch.reshape(-1, BLOCK))
    return codecs.round_to_e2m1(scaled), scales


def _pack(codes: NDArray[np.uint8]) -> NDArray[np.uint64]:
    """Each block's 16 codes as one number, the first code in the lowest bits."""
    pairs = codes.view(np.uint16)
    return (pairs | pairs >> 4).astype(np.uint8).view(np.uint64)
