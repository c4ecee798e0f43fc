"""Joining quantized tensors. No code or scale changes."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from layoutalg.errors import QuantizationError
from layoutalg.quant.blocks import block_ranges
from layoutalg.quant.selection import resolve_axis
from layoutalg.quant.tensor import QuantizedTensor, build_tensor, copy_tensor_scale


def concatenate(tensors: Iterable[QuantizedTensor], axis: int = 0) -> QuantizedTensor:
    """Join tensors of one scheme along `axis`, in the stored order of the first.

    Where their tensor scales differ, the result has one for each line.

    >>> from layoutalg import quantize
    >>> joined = concatenate([quantize(np.full((1, 16), value)) for value in (21.0, 42.0)])
    >>> joined.dequantize()[:, 0], joined.tensor_scale.shape
    (array([21., 42.], dtype=float32), (2, 1))
    """
    parts = _list_tensors(tensors, "concatenate")
    first, axis = parts[0], resolve_axis(axis, parts[0].shape)
    _check_alike(parts, "concatenate", axis)
    for i, q in enumerate(parts[:-1]):
        if axis == q.axis and q.shape[axis] % q.scheme.block_size:
            raise QuantizationError(
                f"tensor {i} has k={q.shape[axis]}, which ends inside a "
                f"{q.scheme.block_size}-value block; only the last one may"
            )
    factor = _join_tensor_scales(parts, axis)
    shape = (*first.shape[:axis], sum(q.shape[axis] for q in parts), *first.shape[axis + 1 :])
    joined = first._order_for([shape[d] for d in first._axis_last]).allocate()
    along, corner = first._axis_last.index(axis), [0] * first.ndim
    for q in parts:
        taken = block_ranges(q._inner_shape, q.scheme)
        q._blocks().copy_to(joined, taken, corner)
        corner[along] += len(taken[along])
    return build_tensor(joined, shape, first.axis, copy_tensor_scale(factor), first.divides)


def stack(tensors: Iterable[QuantizedTensor]) -> QuantizedTensor:
    """Stack `[n, k]` weights of one shape and scheme as `[experts, n, k]`, with no requantizing.

    Each keeps its tensor scale, so `stack(tensors)[i]` has exactly the values of `tensors[i]`.
    The result is in the stored order of the first.

    >>> from layoutalg import quantize
    >>> experts = stack([quantize(np.full((4, 16), value)) for value in (21.0, 42.0)])
    >>> experts.shape, experts.tensor_scale.shape, experts.dequantize()[:, 0, 0]
    ((2, 4, 16), (2, 1, 1), array([21., 42.], dtype=float32))
    """
    parts = _list_tensors(tensors, "stack")
    first = parts[0]
    _check_alike(parts, "stack")
    stacked = first._order_for((len(parts), *first._inner_shape)).allocate()
    for i, q in enumerate(parts):
        q._blocks().copy_to(stacked[i], block_ranges(q._inner_shape, q.scheme))
    factor = np.ones((), np.float32)
    if first.scheme.tensor_scale:
        factor = np.stack(np.broadcast_arrays(*map(_expand_tensor_scale, parts)))
    return build_tensor(stacked, (len(parts), *first.shape), first.axis + 1, factor, first.divides)


def _list_tensors(tensors: Iterable[QuantizedTensor], caller: str) -> list[QuantizedTensor]:
    is_list = isinstance(tensors, Iterable) and not isinstance(tensors, QuantizedTensor)
    parts = list(tensors) if is_list else []
    if not parts or not all(isinstance(q, QuantizedTensor) for q in parts):
        raise QuantizationError(f"{caller} takes a list of one or more QuantizedTensors")
    return parts


def _check_alike(parts: list[QuantizedTensor], caller: str, free: int | None = None) -> None:
    """Refuse tensors that differ in more than their extent along the dim `free`."""
    first = parts[0]
    for i, q in enumerate(parts):
        for what, own, wanted in (
            ("shape", _mask_dim(q.shape, free), _mask_dim(first.shape, free)),
            ("scheme", q.scheme.name, first.scheme.name),
            ("its blocks along axis", q.axis, first.axis),
        ):
            if own != wanted:
                raise QuantizationError(
                    f"cannot {caller}: tensor {i} has {what} {own}, "
                    f"and tensor 0 has {what} {wanted}"
                )
        if q.divides != first.divides:
            raise QuantizationError(
                f"the tensor scale of only one of tensors 0 and {i} divides, and a reciprocal "
                "would change its values; save both in one convention first"
            )


def _mask_dim(shape: tuple[int, ...], free: int | None) -> str:
    return f"({', '.join('any' if d == free else str(extent) for d, extent in enumerate(shape))})"


def _expand_tensor_scale(q: QuantizedTensor) -> NDArray[np.float32]:
    return np.asarray(q.tensor_scale.reshape(q.tensor_scale.shape or (1,) * q.ndim))


def _join_tensor_scales(parts: list[QuantizedTensor], axis: int) -> NDArray[np.float32]:
    first = parts[0]
    factors = [_expand_tensor_scale(q) for q in parts]
    if all(f.shape[axis] == 1 and (f == factors[0]).all() for f in factors):
        return np.asarray(first.tensor_scale)
    if axis == first.axis:
        raise QuantizationError(
            "the tensor scales differ, and a line can have only one; "
            "to join tensors along their blocks, quantize them with the same amax="
        )
    around = np.broadcast_shapes(*(f.shape[:axis] + f.shape[axis + 1 :] for f in factors))
    spread = [
        np.broadcast_to(f, (*around[:axis], q.shape[axis], *around[axis:]))
        for f, q in zip(factors, parts, strict=True)
    ]
    return np.concatenate(spread, axis)
