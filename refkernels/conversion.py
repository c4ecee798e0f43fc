"""`quantize` and `dequantize` on the data's own device, and `repack` for a device."""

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
from layoutalg.quant.quantizer import FLOAT_NAMES, check_axis, read_tensor_scale
from layoutalg.quant.tensor import QuantizedTensor, interleave_lines, permute_dims
from layoutalg.tile_order import check_tile
from refkernels import devices
from refkernels.devices.base import KernelDevice, named
from refkernels.dispatch import tensors
from refkernels.dispatch.calls import what
from refkernels.errors import MatmulError
from refkernels.hardware import CARDS, Hardware
from refkernels.kernels.cuda.conversion import layouts
from refkernels.kernels.steps import Kernel
from refkernels.problem import Operand
from refkernels.problem.lowering import MAX_EXTENT, factor_of
from refkernels.problem.product import Dense, Quantized, float_type

_GPU_TILE = (128, 8)


def quantize(
    w: Any,
    *,
    axis: int = -1,
    pad: bool = False,
    tile: Sequence[int] | None = None,
    tensor_scale: Any = None,
    check_finite: bool = True,
    device: str | None = None,
) -> QuantizedTensor:
    """`layoutalg.quantize` on the array's own device, straight into tile order if `tile` is given.

    `tensor_scale` is a number, or an array of one float on that device, as checkpoints store for
    activations. With it `w` is read once and not twice, and values that are too large saturate.

    To refuse NaN, infinity and a tensor scale that is not positive, it waits for the GPU. With
    `check_finite=False` the host reads nothing. A block that is not finite then gets the scale byte
    for NaN, and a tensor scale that was not given is not finite either.

    >>> quantize(np.ones((3, 32), np.float16), tile=(128, 8))
    <QuantizedTensor nvfp4 shape=(3, 32) axis=1 tile=(128, 8) device=cpu>
    """
    with tensors.on_stream_of(w) if tensors.is_tensor(w) else nullcontext():
        w, given = tensors.as_array(w), tensors.as_array(tensor_scale)
        if not (isinstance(w, np.ndarray) or is_on_gpu(w)):
            raise MatmulError(f"w must be a NumPy or CuPy array, not {what(w)}")
        where = devices.resolve(
            device, {"w": w} | ({"tensor_scale": given} if is_on_gpu(given) else {})
        )
        if not isinstance(where, KernelDevice):
            q = la.quantize(w, axis=axis, pad=pad, tensor_scale=given)
            return q if tile is None else q.to_tile_order(tile)

        axis = check_axis(w, axis, pad)
        if not w.dtype.isnative:
            w = w.astype(w.dtype.newbyteorder())
        lines = w.transpose(_axis_last(w.ndim, axis))
        if tile is not None and w.ndim < 2:
            raise la.QuantizationError(f"tile order needs two dims, and the shape is {w.shape}")
        order = in_rows(lines.shape) if tile is None else in_tiles(lines.shape, check_tile(tile))
        given, kind = _given_scale(given)
        byte, buffers = np.dtype(np.uint8), {"w": w, layouts.GIVEN: given}
        buffers["q"] = where.empty(order.packed_shape, byte)
        buffers["q_scales"] = where.empty(order.scale_layout.shape, byte)
        buffers["q_tensor_scale"] = where.empty((), np.dtype(np.float32))
        kernels = quantizer_kernels(where.describe(lines), order, where.hardware, kind)
        peak_bytes = 4 * kernels[0].grid[0]
        peaks = buffers[layouts.PEAKS] = where.scratch(layouts.PEAKS, peak_bytes)
        for kernel in kernels:
            where.launch(kernel, where.arguments(kernel, buffers))
        # On the host the tensor checks its own scales, so they must be refused here in any case.
        checks = check_finite or not is_on_gpu(w)
        if checks and not np.isfinite(where.download(peaks)[:peak_bytes].view(np.float32)).all():
            if is_on_gpu(given):
                read_tensor_scale(where.download(given))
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
    return q if axis == w.ndim - 1 else permute_dims(q, _axis_back(w.ndim, axis))


def dequantize(
    q: QuantizedTensor, *, dtype: DTypeLike = np.float32, device: str | None = None
) -> Any:
    """`q.dequantize().astype(dtype)`, on the tensor's own device.

    >>> dequantize(la.quantize(np.ones(16)), dtype=np.float16)[:2]
    array([1., 1.], dtype=float16)
    """
    if not isinstance(q, QuantizedTensor):
        raise MatmulError(f"dequantize takes a QuantizedTensor, not {what(q)}")
    item, where = float_type(tensors.as_dtype(dtype), "dtype"), devices.resolve(device, {"q": q})
    if not isinstance(where, KernelDevice):
        return q.dequantize().astype(item, copy=False)
    lines = q if q.axis == q.ndim - 1 else permute_dims(q, _axis_last(q.ndim, q.axis))
    out = where.empty(lines.shape, item)
    if out.size:
        kernel = dequantizer_kernel(where.describe(lines), item.name, where.hardware)
        where.launch(kernel, where.arguments(kernel, named("q", q) | {"out": out}))
    return out.transpose(_axis_back(q.ndim, q.axis))


def repack(q: QuantizedTensor, device: str | None = None) -> QuantizedTensor:
    """The same values, in the stored layout that `device` multiplies fastest.

    That is tile order on a GPU. On the CPU it is interleaved order for NVFP4 and MXFP4, and rows
    order for the integer schemes. `device` is any that `plan` takes, and by default the tensor's
    own. The buffers stay on the device where they are, and `q` is returned if it suits already.

    >>> repack(la.quantize(np.ones((3, 32))))
    <QuantizedTensor nvfp4 shape=(3, 32) axis=1 tile=(16, 16) interleaved device=cpu>
    """
    if not isinstance(q, QuantizedTensor):
        raise MatmulError(f"repack takes a QuantizedTensor, not {what(q)}")
    name = q.device if device is None else device
    for_gpu = name in ("cuda", *CARDS) or isinstance(devices.resolve(name, {}), KernelDevice)
    if q.ndim < 2 or (for_gpu and q.tile == _GPU_TILE):
        return q
    on_host = q.to("cpu")
    if for_gpu:
        moved = on_host.to_tile_order(_GPU_TILE)
    elif q.scheme.value == "e2m1":
        moved = interleave_lines(on_host)
    else:
        moved = on_host.to_rows()
    return q if moved is on_host else moved.to(q.device)


@lru_cache(maxsize=256)
def quantizer_kernels(
    w: Dense | Quantized, order: Order, hardware: Hardware, given: str | None = None
) -> tuple[Kernel, ...]:
    fresh, number = (Dense((), (), np.dtype(item), 16) for item in (np.uint8, np.float32))
    padded = order.layout.shape
    q = Quantized(
        padded, len(padded) - 1, order.layout, order.scale_layout, False, fresh, fresh, number
    )
    batch = _batch(w.shape)
    return layouts.quantize(
        factor_of("w", w, batch, "w").values, factor_of("q", q, batch, "q"), hardware, given
    )


@lru_cache(maxsize=256)
def dequantizer_kernel(q: Quantized, dtype: str, hardware: Hardware) -> Kernel:
    target = Operand.dense("out", _batch(q.shape), (1, *q.shape)[-2:], dtype)
    return layouts.convert(factor_of("q", q, _batch(q.shape), "q"), target, hardware)


def _given_scale(given: Any) -> tuple[Any, str | None]:
    """A tensor scale as the kernel's argument, and its kind. One on the GPU stays unread."""
    if given is None:
        return None, None
    if not is_on_gpu(given):
        return read_tensor_scale(given), layouts.NUMBER
    if given.size != 1 or given.dtype.name not in FLOAT_NAMES:
        raise la.QuantizationError(
            f"a tensor_scale on the GPU must hold one float, and this is {given.dtype} "
            f"of shape {given.shape}"
        )
    return given, given.dtype.name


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
