"""Floats to a `QuantizedTensor`, a box at a time."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, NDArray

from layoutalg.data.arrays import aligned_zeros
from layoutalg.errors import QuantizationError
from layoutalg.quant import gptq, recipes
from layoutalg.quant.blocks import (
    block_boxes,
    block_type,
    in_blocks,
    in_rows,
    in_values,
    scale_type,
)
from layoutalg.quant.codecs import Floats, first_where
from layoutalg.quant.hessian import Hessian
from layoutalg.quant.placement import DeviceError, is_on_gpu, to_numpy
from layoutalg.quant.selection import resolve_axis
from layoutalg.quant.tensor import QuantizedTensor, build_tensor
from layoutalg.scheme import NVFP4, Scheme
from layoutalg.strided.boxes import Box, boxes

FLOAT_NAMES = ("float16", np.dtype(ml_dtypes.bfloat16).name, "float32", "float64")
METHODS = ("absmax", "search", "gptq")

_Piece = tuple[Box, Floats, NDArray[Any]]
"""A box of blocks, the values to round with a block in each row, and their scales."""


@np.errstate(over="ignore", invalid="ignore")  # values saturate, as under a given tensor scale
def quantize(
    w: ArrayLike,
    scheme: str | Scheme = "nvfp4",
    method: str = "absmax",
    axis: int = -1,
    *,
    pad: bool = False,
    importance: ArrayLike | None = None,
    amax: float | None = None,
    tensor_scale: ArrayLike | None = None,
    hessian: ArrayLike | Hessian | Sequence[Hessian] | None = None,
) -> QuantizedTensor:
    """Quantize `w` in rows order, with blocks along `axis`.

    `w` and the other arrays may also be PyTorch tensors or parameters.

    The methods differ in how they choose codes and scales, and all give the same format:

    - "absmax" scales each block by its largest magnitude. For NVFP4 that gives the codes and scales
      of NVIDIA's ModelOpt, and for MXFP4 torchao's.
    - "search" tries the scales around that one and keeps the one with the least squared error,
      weighted by `importance`: a number for each place along `axis`.
    - "gptq" lowers the error of the layer's output. `hessian` is `x.T @ x` over sample inputs `x`,
      as a `[k, k]` array or a `Hessian`. A stack of experts may have one for each.

    `amax` stands for the tensor's largest magnitude, so that several tensors can share one tensor
    scale. `tensor_scale` gives that scale itself, as a checkpoint stores one for activations, and
    values too large for it saturate. `pad=True` fills a last partial block with zeros, and the
    shape stays.

    >>> q = quantize(np.linspace(-6, 6, 32).reshape(2, 16))
    >>> q, q.packed.shape, q.scales.shape
    (<QuantizedTensor nvfp4 shape=(2, 16) axis=1 tile=None device=cpu>, (2, 8), (2, 1))
    """
    scheme = Scheme.named(scheme)
    check_method(scheme, method, weighted=importance is not None)
    if (method == "gptq") != (hessian is not None):
        raise QuantizationError(
            "the method 'gptq' needs hessian=x.T @ x, over sample inputs x of the layer"
            if hessian is None
            else "only the method 'gptq' takes a hessian"
        )
    if is_on_gpu(w):
        raise DeviceError("layoutalg quantizes on the host; on the GPU, use refkernels.quantize")
    values = to_numpy(w, "w")
    axis = check_axis(values, axis, pad, scheme)
    lines = np.moveaxis(values, axis, -1)
    k = lines.shape[-1]
    weights = None if importance is None else _normalize_importance(importance, k, scheme)
    own = largest_magnitude(values, axis, scheme)
    if tensor_scale is None:
        largest = own if amax is None else _check_amax(amax, own, scheme)
        factor = recipes.tensor_scale(scheme, largest)
    elif amax is None:
        factor = read_tensor_scale(tensor_scale, scheme)
    else:
        raise QuantizationError("amax and tensor_scale both set the tensor scale; give only one")

    grid = in_blocks(lines.shape, scheme)
    codes, scales = aligned_zeros(grid, block_type(scheme)), np.empty(grid, scale_type(scheme))
    if method == "gptq":
        pieces = _scale_by_gptq(lines, scheme, factor, _list_hessians(hessian, lines.shape, axis))
    else:
        pieces = _scale_by_block(lines, scheme, factor, method, weights)
    for box, blocks, chosen in pieces:
        packed = recipes.pack_codes(scheme, blocks, chosen, factor)
        codes[box] = packed.view(codes.dtype).reshape(codes[box].shape)
        scales[box] = chosen.reshape(codes[box].shape)
    stored = in_rows(lines.shape, scheme).wrap_buffers(codes, scales)
    return build_tensor(stored, values.shape, axis, np.array(factor))


def _scale_by_block(
    lines: NDArray[Any], scheme: Scheme, factor: np.float32, method: str, weights: Floats | None
) -> Iterator[_Piece]:
    for box in block_boxes(lines.shape, scheme):
        part = _load_blocks(lines, box, scheme)
        blocks = part.reshape(-1, scheme.block_size)
        chosen = recipes.choose_scales(scheme, recipes.find_peaks(blocks), factor)
        if method == "search":
            by_value = weights
            if weights is not None:
                by_line = np.broadcast_to(weights[in_values(box, scheme)[-1]], part.shape)
                by_value = by_line.reshape(blocks.shape)
            chosen = recipes.search_scales(scheme, blocks, chosen, factor, by_value)
        yield box, blocks, chosen


def _scale_by_gptq(
    lines: NDArray[Any], scheme: Scheme, factor: np.float32, hessians: list[Any]
) -> Iterator[_Piece]:
    *grid, blocks = in_blocks(lines.shape, scheme)
    shared, k = len(hessians) == 1, blocks * scheme.block_size
    count = min(gptq.LINES, prod(grid if shared else grid[1:]))
    owner = None
    for box in boxes((*grid, blocks), count * blocks):
        if (expert := 0 if shared else box[0].start) != owner:
            owner = expert
            factors = _check_hessian(hessians[owner], lines.shape[-1])._factorize(scheme.block_size)
        part = _load_blocks(lines, box, scheme).reshape(-1, k)
        targets, chosen = gptq.adjust_weights(scheme, part, factors, factor)
        yield box, targets.reshape(-1, scheme.block_size), chosen.reshape(-1)


def _list_hessians(given: Any, shape: tuple[int, ...], axis: int) -> list[Any]:
    """One Hessian for all the lines, or one for each expert, which the caller checks in turn."""
    first = given[0] if isinstance(given, list | tuple) and given else given
    of_experts = len(getattr(first, "shape", ())) == (3 if first is given else 2)
    if not (of_experts and len(shape) == 3 and axis):
        return [_check_hessian(given, shape[-1])]
    if len(given) != shape[0]:
        raise QuantizationError(
            f"there are {len(given)} Hessians for {shape[0]} experts; give one for each or for all"
        )
    return list(given)


def _check_hessian(given: Any, k: int) -> Hessian:
    if (shape := tuple(np.shape(given))) != (k, k):
        raise QuantizationError(
            f"the Hessian has shape {shape}, and a weight with k={k} needs {k, k}: "
            "x.T @ x over sample inputs x of shape [tokens, k]"
        )
    return given if isinstance(given, Hessian) else Hessian(given)


def check_method(scheme: Scheme, method: str, *, weighted: bool) -> None:
    if method not in METHODS:
        raise QuantizationError(
            f"unknown method {method!r}; the methods are: {', '.join(map(repr, METHODS))}"
        )
    if method == "search" and scheme.block_scale not in recipes.SEARCHED:
        raise QuantizationError(f"'search' tries scale bytes, which {scheme} lacks; use 'absmax'")
    if weighted and method != "search":
        raise QuantizationError("only the method 'search' takes an importance")


def check_axis(values: Any, axis: int, pad: bool, scheme: Scheme = NVFP4) -> int:
    """Refuse a dtype or shape that cannot be quantized, and return the axis counted from 0."""
    if values.dtype.name not in FLOAT_NAMES:
        raise QuantizationError(
            f"cannot quantize {values.dtype}: pass float32, float16, bfloat16 or float64, "
            "for example w.astype(numpy.float32)"
        )
    axis = resolve_axis(axis, values.shape)
    k, block = values.shape[axis], scheme.block_size
    if k % block and scheme.block_scale and not pad:
        raise QuantizationError(
            f"k={k} is not a multiple of the {block}-value block; "
            f"pad to {k + -k % block} or pass pad=True"
        )
    return axis


def largest_magnitude(values: NDArray[Any], axis: int, scheme: Scheme) -> np.float32:
    """The largest magnitude of the values. A value that is not finite in float32 is refused."""
    lines, largest = np.moveaxis(values, axis, -1), np.float32(0)
    for box in block_boxes(lines.shape, scheme):
        part = _load_blocks(lines, box, scheme)
        peak = np.maximum(part.max(), -part.min())
        if not np.isfinite(peak):
            inside = first_where(~np.isfinite(part))
            at = [s.start + i for s, i in zip(in_values(box, scheme), inside, strict=True)]
            value = lines[tuple(at)]
            at.insert(axis % values.ndim, at.pop())
            raise QuantizationError(
                f"cannot quantize {value} at position {tuple(at)}: values must be finite in float32"
            )
        largest = max(largest, peak)
    return largest


def read_tensor_scale(tensor_scale: ArrayLike, scheme: Scheme = NVFP4) -> np.float32:
    """A given tensor scale, as the float32 that is stored."""
    if scheme.tensor_scale is None:
        raise QuantizationError(f"{scheme} has no tensor scale, so it takes no tensor_scale")
    given = to_numpy(tensor_scale, "tensor_scale")
    if given.size == 1 and (given.dtype.kind in "iu" or given.dtype.name in FLOAT_NAMES):
        with np.errstate(over="ignore"):
            factor = np.float32(given.flat[0])
        if 0 < factor < np.inf:
            return factor
    raise QuantizationError(
        f"tensor_scale must be one positive number that float32 holds, not {tensor_scale!r:.60}"
    )


def _check_amax(amax: float, own: np.float32, scheme: Scheme) -> np.float32:
    if scheme.tensor_scale is None:
        raise QuantizationError(f"amax sets the tensor scale, and {scheme} has none")
    with np.errstate(over="ignore"):
        given = np.float32(to_numpy(amax, "amax"))
    if given.ndim or not own <= given < np.inf:
        raise QuantizationError(
            f"amax must be one finite number of at least {own}, the tensor's largest magnitude, "
            f"not {amax!r}"
        )
    return given


def _normalize_importance(importance: ArrayLike, k: int, scheme: Scheme) -> Floats:
    """Pad the importance to whole blocks. Only ratios count, so each block's largest is 1."""
    given = to_numpy(importance, "importance").astype(np.float64)
    if given.shape != (k,):
        raise QuantizationError(
            f"the importance has shape {given.shape}; give one number for each of k={k} channels"
        )
    bad = ~(np.isfinite(given) & (given >= 0))
    if bad.any():
        raise QuantizationError(
            f"importance {given[bad][0]} of channel {bad.argmax()} must be finite and not negative"
        )
    by_block = np.pad(given, (0, -k % scheme.block_size)).reshape(-1, scheme.block_size)
    peaks = by_block.max(axis=1, keepdims=True)
    return (by_block / np.where(peaks == 0, 1, peaks)).astype(np.float32).reshape(-1)


def _load_blocks(lines: NDArray[Any], box: Box, scheme: Scheme) -> Floats:
    """The box as contiguous float32, filled with zeros to whole blocks. Do not write to it."""
    part = lines[in_values(box, scheme)]
    k = part.shape[-1]
    width = k + -k % scheme.block_size
    if part.dtype == np.float32 and part.flags.c_contiguous and k == width:
        return part
    if abs(part.strides[-1]) > part.itemsize:  # gather in memory order, and transpose in cache
        part = part.copy(order="K")
    whole = np.empty((*part.shape[:-1], width), np.float32)
    with np.errstate(over="ignore"):
        whole[..., :k] = part
    whole[..., k:] = 0
    return whole
