"""What every `QuantizedTensor` is checked for when it is made."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from layoutalg.errors import QuantizationError
from layoutalg.layout import bounds
from layoutalg.proofs.properties import is_contiguous, widest_vector
from layoutalg.quant.blocks import scale_type
from layoutalg.quant.codecs import SCALES, first_where
from layoutalg.quant.placement import DeviceError, is_on_gpu

if TYPE_CHECKING:
    from layoutalg.quant.tensor import QuantizedTensor


def check(q: QuantizedTensor) -> None:
    _check_buffers(q)
    _check_layouts(q)
    if q.device == "cpu":
        _check_block_scales(q)
        _check_tensor_scale(q)


def check_type(name: str, buffer: Any, dtype: Any) -> None:
    if buffer.dtype != dtype:
        raise QuantizationError(f"{name} must be {np.dtype(dtype)}, not {buffer.dtype}")


def _check_buffers(q: QuantizedTensor) -> None:
    buffers = {"packed": q.packed, "scales": q.scales, "tensor_scale": q.tensor_scale}
    for name, buffer in buffers.items():
        if not (is_on_gpu(buffer) or isinstance(buffer, np.ndarray)):
            raise QuantizationError(f"{name} must be an array, not a {type(buffer).__name__}")
        if is_on_gpu(buffer) != is_on_gpu(q.packed):
            raise DeviceError(f"packed and {name} are on different devices")
        if name != "tensor_scale":
            check_type(name, buffer, np.uint8 if name == "packed" else scale_type(q.scheme))
            if not buffer.flags.c_contiguous:
                raise QuantizationError(f"{name} must be contiguous")
    if not 0 <= q.axis < q.ndim:
        raise QuantizationError(f"axis {q.axis} is not a dim of shape {q.shape}")
    if q.tensor_scale.dtype != np.float32:
        raise QuantizationError(f"the tensor scale must be float32, not {q.tensor_scale.dtype}")
    lines = tuple(1 if d == q.axis else extent for d, extent in enumerate(q.shape))
    given = q.tensor_scale.shape
    if given and (
        len(given) != q.ndim or any(g not in (1, n) for g, n in zip(given, lines, strict=True))
    ):
        raise QuantizationError(
            f"the tensor scale has shape {given}; "
            f"give one number, or a shape that broadcasts to {lines}"
        )


def _check_layouts(q: QuantizedTensor) -> None:
    padded, block = q.layout.shape, q.scheme.block_size
    if len(padded) != q.ndim or any(p < n for p, n in zip(padded, q.shape, strict=True)):
        raise QuantizationError(f"a layout of shape {padded} cannot hold shape {q.shape}")
    grid = tuple(p // block if d == q.axis else p for d, p in enumerate(padded))
    if q.scale_layout.shape != grid:
        raise QuantizationError(
            f"values of shape {padded} need scales of shape {grid}, not {q.scale_layout.shape}"
        )
    stored = [("codes", q.layout, q.packed.size * 8 // q.scheme.bits)]
    if q.scheme.block_scale:
        stored.append(("scales", q.scale_layout, q.scales.size))
    elif q.scales.size != 1 or (q.scale_layout.size and bounds(q.scale_layout) != (0, 0)):
        raise QuantizationError(f"{q.scheme} has no block scales, so every block reads one 1.0")
    for what, layout, held in stored:
        if layout.size != held or not is_contiguous(layout):
            raise QuantizationError(f"{layout} does not address each of the {held} {what} once")
    if q.layout.size and widest_vector(q.layout.permute(*q._axis_last)) % block:
        raise QuantizationError(
            f"{q.layout} does not keep a block's {block} codes together in order"
        )


def _check_block_scales(q: QuantizedTensor) -> None:
    if q.scheme.block_scale in SCALES:
        most = len(SCALES[q.scheme.block_scale]) - 1
        if q.scales.max(initial=0) > most:
            at = first_where(q.scales > most)
            raise QuantizationError(
                f"scale byte {q.scales[at]:#04x} at {at} is NaN or negative; "
                f"the largest is {most:#04x}"
            )
        return
    usable = np.isfinite(q.scales) & (q.scales >= 0) if q.scheme.block_scale else q.scales == 1
    if not usable.all():
        at = first_where(~usable)
        raise QuantizationError(f"the scale at {at} cannot be {q.scales[at]} in {q.scheme}")


def _check_tensor_scale(q: QuantizedTensor) -> None:
    if q.scheme.tensor_scale is None and (q.divides or (q.tensor_scale != 1).any()):
        raise QuantizationError(f"{q.scheme} has no tensor scale, so it is multiplied by 1")
    usable = np.isfinite(q.tensor_scale) & (
        q.tensor_scale > 0 if q.divides else q.tensor_scale >= 0
    )
    if not usable.all():
        raise QuantizationError(
            f"a tensor scale that {'divides' if q.divides else 'multiplies'} "
            f"cannot be {q.tensor_scale[first_where(~usable)]}"
        )
