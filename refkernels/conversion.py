"""`quantize` and `dequantize` where the data is, with the same bits as on the CPU."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

import layoutalg as la
from layoutalg.quant.blocks import Order, in_rows, in_tiles
from layoutalg.quant.placement import is_on_gpu
from layoutalg.quant.quantizer import checked_axis
from layoutalg.quant.tensor import QuantizedTensor, permuted
from layoutalg.tile_order import checked_tile
from refkernels import devices, foreign
from refkernels.calls import what
from refkernels.devices.base import KernelDevice, named
from refkernels.errors import MatmulError
from refkernels.hardware import Hardware
from refkernels.kernels.conversion import layouts
from refkernels.kernels.steps import Kernel
from refkernels.problem import Operand
from refkernels.problem.lowering import MAX_EXTENT, factor_of
from refkernels.problem.product import Dense, Quantized, float_type


def quantize(
    w: Any,
    *,
    axis: int = -1,
    pad: bool = False,
    tile: Sequence[int] | None = None,
    check_finite: bool = True,
    device: str | None = None,
) -> QuantizedTensor:
    """`layoutalg.quantize` on the array's own device, straight into tile order if `tile` is given.

    To refuse NaN and infinity it waits for the GPU. With `check_finite=False` it does not, and such
    input leaves a tensor scale that is not finite.

    >>> quantize(np.ones((3, 32), np.float16), tile=(128, 8))
    <QuantizedTensor nvfp4 shape=(3, 32) axis=1 tile=(128, 8) device=cpu>
    """
    with foreign.on_stream_of(w) if foreign.is_tensor(w) else nullcontext():
        w = foreign.as_array(w)
        if not (isinstance(w, np.ndarray) or is_on_gpu(w)):
            raise MatmulError(f"w must be a NumPy or CuPy array, not {what(w)}")
        where = devices.resolve(device, {"w": w})
        if not isinstance(where, KernelDevice):
            q = la.quantize(w, axis=axis, pad=pad)
            return q if tile is None else q.to_tile_order(tile)

        axis = checked_axis(w, axis, pad)
        if not w.dtype.isnative:
            w = w.astype(w.dtype.newbyteorder())
        lines = w.transpose(_axis_last(w.ndim, axis))
        if tile is not None and w.ndim < 2:
            raise la.QuantizationError(f"tile order needs two dims, and the shape is {w.shape}")
        order = in_rows(lines.shape) if tile is None else in_tiles(lines.shape, checked_tile(tile))
        byte, buffers = np.dtype(np.uint8), {"w": w}
        buffers["q"] = where.empty(order.packed_shape, byte)
        buffers["q_scales"] = where.empty(order.scale_layout.shape, byte)
        buffers["q_tensor_scale"] = where.empty((), np.dtype(np.float32))
        kernels = quantizer_kernels(where.describe(lines), order, where.hardware)
        buffers[layouts.PEAKS] = where.scratch(layouts.PEAKS, 4 * kernels[0].grid[0])
        for kernel in kernels:
            where.launch(kernel, where.arguments(kernel, buffers))
        # On the host the tensor checks its own scale, so it must be refused here in any case.
        if (check_finite or not is_on_gpu(w)) and not np.isfinite(
            where.download(buffers["q_tensor_scale"])
        ):
            la.quantize(where.download(w), axis=axis, pad=pad)  # which raises, with the position
    q = QuantizedTensor(
        shape=lines.shape,
        axis=w.ndim - 1,
        packed=buffers["q"],
        layout=order.layout,
        scales=buffers["q_scales"],
        scale_layout=order.scale_layout,
        tensor_scale=buffers["q_tensor_scale"],
    )
    return q if axis == w.ndim - 1 else permuted(q, _axis_back(w.ndim, axis))


def dequantize(
    q: QuantizedTensor, *, dtype: DTypeLike = np.float32, device: str | None = None
) -> Any:
    """`q.dequantize().astype(dtype)`, on the tensor's own device.

    >>> dequantize(la.quantize(np.ones(16)), dtype=np.float16)[:2]
    array([1., 1.], dtype=float16)
    """
    if not isinstance(q, QuantizedTensor):
        raise MatmulError(f"dequantize takes a QuantizedTensor, not {what(q)}")
    item, where = float_type(foreign.as_dtype(dtype), "dtype"), devices.resolve(device, {"q": q})
    if not isinstance(where, KernelDevice):
        return q.dequantize().astype(item, copy=False)
    lines = q if q.axis == q.ndim - 1 else permuted(q, _axis_last(q.ndim, q.axis))
    out = where.empty(lines.shape, item)
    if out.size:
        kernel = dequantizer_kernel(where.describe(lines), item.name, where.hardware)
        where.launch(kernel, where.arguments(kernel, named("q", q) | {"out": out}))
    return out.transpose(_axis_back(q.ndim, q.axis))


@lru_cache(maxsize=256)
def quantizer_kernels(
    w: Dense | Quantized, order: Order, hardware: Hardware
) -> tuple[Kernel, Kernel]:
    fresh, number = (Dense((), (), np.dtype(item), 16) for item in (np.uint8, np.float32))
    padded = order.layout.shape
    q = Quantized(
        padded, len(padded) - 1, order.layout, order.scale_layout, False, fresh, fresh, number
    )
    batch = _batch(w.shape)
    return layouts.quantize(
        factor_of("w", w, batch, "w").values, factor_of("q", q, batch, "q"), hardware
    )


@lru_cache(maxsize=256)
def dequantizer_kernel(q: Quantized, dtype: str, hardware: Hardware) -> Kernel:
    target = Operand.dense("out", _batch(q.shape), (1, *q.shape)[-2:], dtype)
    return layouts.convert(factor_of("q", q, _batch(q.shape), "q"), target, hardware)


def _batch(shape: tuple[int, ...]) -> tuple[int, ...]:
    if max(*shape, prod(shape[:-2])) > MAX_EXTENT:
        raise MatmulError(
            f"shape {shape} is too large: each dim and the batch are at most {MAX_EXTENT}"
        )
    return shape[:-2]


def _axis_last(ndim: int, axis: int) -> list[int]:
    return [*range(axis), *range(axis + 1, ndim), axis]


def _axis_back(ndim: int, axis: int) -> list[int]:
    return [*range(axis), ndim - 1, *range(axis, ndim - 1)]
