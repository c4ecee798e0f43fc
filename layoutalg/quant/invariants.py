"""The checks that the fields of every `QuantizedTensor` pass when it is made."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from layoutalg.errors import QuantizationError
from layoutalg.layout import bounds
from layoutalg.proofs.properties import is_contiguous, widest_vector
from layoutalg.quant.blocks import Blocks, scale_type
from layoutalg.quant.codecs import SCALES, first_where
from layoutalg.quant.placement import DeviceError, is_on_gpu
from layoutalg.scheme import Scheme


def check_type(name: str, buffer: Any, dtype: Any) -> None:
    if buffer.dtype != dtype:
        raise QuantizationError(f"{name} must be {np.dtype(dtype)}, not {buffer.dtype}")


def check_buffers(packed: Any, scales: Any, tensor_scale: Any, scheme: Scheme) -> None:
    buffers = {"packed": packed, "scales": scales, "tensor_scale": tensor_scale}
    for name, buffer in buffers.items():
        if not (is_on_gpu(buffer) or isinstance(buffer, np.ndarray)):
            raise QuantizationError(f"{name} must be an array, not a {type(buffer).__name__}")
        if is_on_gpu(buffer) != is_on_gpu(packed):
            raise DeviceError(f"packed and {name} are on different devices")
        if name != "tensor_scale":
            check_type(name, buffer, np.uint8 if name == "packed" else scale_type(scheme))
            if not buffer.flags.c_contiguous:
                raise QuantizationError(f"{name} must be contiguous")


def check_shapes(shape: tuple[int, ...], axis: int, tensor_scale: Any) -> None:
    if not 0 <= axis < len(shape):
        raise QuantizationError(f"axis {axis} is not a dim of shape {shape}")
    if tensor_scale.dtype != np.float32:
        raise QuantizationError(f"the tensor scale must be float32, not {tensor_scale.dtype}")
    lines = tuple(1 if d == axis else extent for d, extent in enumerate(shape))
    given = tensor_scale.shape
    if given and (
        len(given) != len(shape) or any(g not in (1, n) for g, n in zip(given, lines, strict=True))
    ):
        raise QuantizationError(
            f"the tensor scale has shape {given}; "
            f"give one number, or a shape that broadcasts to {lines}"
        )


def check_layouts(held: Blocks, shape: tuple[int, ...], axis: int) -> None:
    """Check layouts that are in the tensor's own dim order, with the blocks along `axis`."""
    layout, scale_layout, scheme = held.layout, held.scale_layout, held.scheme
    padded, block = layout.shape, scheme.block_size
    if len(padded) != len(shape) or any(p < n for p, n in zip(padded, shape, strict=True)):
        raise QuantizationError(f"a layout of shape {padded} cannot hold shape {shape}")
    grid = tuple(p // block if d == axis else p for d, p in enumerate(padded))
    if scale_layout.shape != grid:
        raise QuantizationError(
            f"values of shape {padded} need scales of shape {grid}, not {scale_layout.shape}"
        )
    stored = [("codes", layout, held.packed.size * 8 // scheme.bits)]
    if scheme.block_scale:
        stored.append(("scales", scale_layout, held.scales.size))
    elif held.scales.size != 1 or (scale_layout.size and bounds(scale_layout) != (0, 0)):
        raise QuantizationError(f"{scheme} has no block scales, so every block reads one 1.0")
    for what, addresses, count in stored:
        if addresses.size != count or not is_contiguous(addresses):
            raise QuantizationError(f"{addresses} does not address each of the {count} {what} once")
    axis_last = [*(d for d in range(len(shape)) if d != axis), axis]
    if layout.size and widest_vector(layout.permute(*axis_last)) % block:
        raise QuantizationError(f"{layout} does not keep a block's {block} codes together in order")


def check_block_scales(scales: NDArray[Any], scheme: Scheme) -> None:
    if scheme.block_scale in SCALES:
        most = len(SCALES[scheme.block_scale]) - 1
        if scales.max(initial=0) > most:
            at = first_where(scales > most)
            raise QuantizationError(
                f"scale byte {scales[at]:#04x} at {at} is NaN or negative; "
                f"the largest is {most:#04x}"
            )
        return
    usable = np.isfinite(scales) & (scales >= 0) if scheme.block_scale else scales == 1
    if not usable.all():
        at = first_where(~usable)
        raise QuantizationError(f"the scale at {at} cannot be {scales[at]} in {scheme}")


def check_tensor_scale(tensor_scale: NDArray[Any], divides: bool, scheme: Scheme) -> None:
    if scheme.tensor_scale is None and (divides or (tensor_scale != 1).any()):
        raise QuantizationError(f"{scheme} has no tensor scale, so it is multiplied by 1")
    usable = np.isfinite(tensor_scale) & (tensor_scale > 0 if divides else tensor_scale >= 0)
    if not usable.all():
        raise QuantizationError(
            f"a tensor scale that {'divides' if divides else 'multiplies'} "
            f"cannot be {tensor_scale[first_where(~usable)]}"
        )
