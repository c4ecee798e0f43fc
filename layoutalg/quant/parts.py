"""Taking parts of quantized tensors and joining them. No code or scale changes."""

import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layoutalg.errors import QuantizationError, integer
from layoutalg.proofs.properties import same_addresses
from layoutalg.quant.blocks import Blocks, Order, in_blocks, in_rows, in_tiles
from layoutalg.quant.tensor import QuantizedTensor, with_buffers


def select(q: QuantizedTensor, key: Any) -> QuantizedTensor:
    """`q[key]`, for integers, slices and `...`."""
    keys, stored = _one_for_each_dim(key, q.shape), q._blocks()
    kept = [range(extent)[k] for k, extent in zip(keys, q.shape, strict=True)]
    blocks = _whole_blocks(kept[q.axis], q)
    lines = [_as_slice(kept[d]) for d in q._axis_last[:-1]]
    codes, scales = stored.read((*lines, blocks))
    shape = tuple(len(part) for part in kept if isinstance(part, range))
    axis = sum(isinstance(part, range) for part in kept[: q.axis])
    factor = q.tensor_scale
    if factor.ndim:
        picks = [
            k if extent > 1 else slice(None) if isinstance(k, slice) else 0
            for k, extent in zip(keys, factor.shape, strict=True)
        ]
        factor = factor[tuple(picks)]
    return _assembled(q, codes, scales, shape, axis, factor)


def concatenate(tensors: Iterable[QuantizedTensor], axis: int = 0) -> QuantizedTensor:
    """Join tensors of one scheme along `axis`, in the order (rows or tiles) of the first.

    Where their tensor scales differ, the result has one for each line.

    >>> from layoutalg import quantize
    >>> joined = concatenate([quantize(np.full((1, 16), value)) for value in (21.0, 42.0)])
    >>> joined.dequantize()[:, 0], joined.tensor_scale.shape
    (array([21., 42.], dtype=float32), (2, 1))
    """
    parts = _listed(tensors, "concatenate")
    axis = _checked_join(parts, axis)
    first = parts[0]
    inner = first._axis_last.index(axis)
    stored = [
        q._blocks().read(tuple(slice(0, n) for n in in_blocks(q._inner_shape, q.scheme)))
        for q in parts
    ]
    codes, scales = (np.concatenate(buffers, inner) for buffers in zip(*stored, strict=True))
    shape = (*first.shape[:axis], sum(q.shape[axis] for q in parts), *first.shape[axis + 1 :])
    return _assembled(first, codes, scales, shape, first.axis, _joined_factor(parts, axis))


def stack(tensors: Iterable[QuantizedTensor]) -> QuantizedTensor:
    """Stack `[n, k]` weights of one shape and scheme as `[experts, n, k]`, with no requantizing.

    Each keeps its tensor scale, so `stack(tensors)[i]` has exactly the values of `tensors[i]`.
    The result is in the order (rows or tiles) of the first.

    >>> from layoutalg import quantize
    >>> experts = stack([quantize(np.full((4, 16), value)) for value in (21.0, 42.0)])
    >>> experts.shape, experts.tensor_scale.shape, experts.dequantize()[:, 0, 0]
    ((2, 4, 16), (2, 1, 1), array([21., 42.], dtype=float32))
    """
    parts = _listed(tensors, "stack")
    first = parts[0]
    for i, q in enumerate(parts):
        for what, own, wanted in (
            ("shape", q.shape, first.shape),
            ("scheme", q.scheme.name, first.scheme.name),
            ("its blocks along axis", q.axis, first.axis),
        ):
            if own != wanted:
                raise QuantizationError(
                    f"cannot stack: tensor {i} has {what} {own}, and tensor 0 has {what} {wanted}"
                )
    _check_divides(parts)

    def order(*experts: int) -> Order:
        shape = (*experts, *first._inner_shape)
        tile, scheme = first.tile, first.scheme
        return in_tiles(shape, tile, scheme) if tile else in_rows(shape, scheme)

    one = order()
    members = [_stored_in(one, q) for q in parts]
    codes = np.concatenate([member.packed.reshape(-1) for member in members])
    scales = np.concatenate([member.scales.reshape(-1) for member in members])
    factors = np.stack(np.broadcast_arrays(*map(_factor_by_dim, parts)))
    return with_buffers(
        order(len(parts)).holding(codes, scales),
        (len(parts), *first.shape),
        first.axis + 1,
        factors if first.scheme.tensor_scale else np.ones((), np.float32),
        first.divides,
    )


def _stored_in(order: Order, q: QuantizedTensor) -> Blocks:
    stored = q._blocks()
    pairs = (stored.layout, order.layout), (stored.scale_layout, order.scale_layout)
    in_place = all(same_addresses(*pair) for pair in pairs)
    return stored if in_place else stored.moved(q._inner_shape, order)


def _listed(tensors: Iterable[QuantizedTensor], caller: str) -> list[QuantizedTensor]:
    is_list = isinstance(tensors, Iterable) and not isinstance(tensors, QuantizedTensor)
    parts = list(tensors) if is_list else []
    if not parts or not all(isinstance(q, QuantizedTensor) for q in parts):
        raise QuantizationError(f"{caller} takes a list of one or more QuantizedTensors")
    return parts


def _check_divides(parts: list[QuantizedTensor]) -> None:
    for i, q in enumerate(parts):
        if q.divides != parts[0].divides:
            raise QuantizationError(
                f"the tensor scale of only one of tensors 0 and {i} divides, and a reciprocal "
                "would change its values; save both in one convention first"
            )


def _factor_by_dim(q: QuantizedTensor) -> NDArray[np.float32]:
    return np.asarray(q.tensor_scale.reshape(q.tensor_scale.shape or (1,) * q.ndim))


def _assembled(
    like: QuantizedTensor,
    codes: NDArray[Any],
    scales: NDArray[Any],
    shape: tuple[int, ...],
    axis: int,
    factor: NDArray[np.float32],
) -> QuantizedTensor:
    order = in_rows((*shape[:axis], *shape[axis + 1 :], shape[axis]), like.scheme)
    factor = np.array(factor.reshape(()) if factor.size == 1 else factor)
    q = with_buffers(order.holding(codes, scales), shape, axis, factor, like.divides)
    return q.to_tile_order(like.tile) if like.tile and q.ndim > 1 else q


def _one_for_each_dim(key: Any, shape: tuple[int, ...]) -> list[int | slice]:
    keys = list(key) if isinstance(key, tuple) else [key]
    dots = [i for i, k in enumerate(keys) if k is ...]
    if len(dots) > 1 or len(keys) - len(dots) > len(shape):
        raise IndexError(f"shape {shape} takes at most {len(shape)} indices and one `...`")
    at = dots[0] if dots else len(keys)
    keys[at : at + 1] = [slice(None)] * (len(shape) - len(keys) + len(dots))
    for d, (k, extent) in enumerate(zip(keys, shape, strict=True)):
        if isinstance(k, slice):
            continue
        if isinstance(k, bool) or not isinstance(k, int | np.integer):
            raise QuantizationError(
                f"a quantized tensor takes integers, slices and `...`, not {k!r}; "
                "join several parts with concatenate"
            )
        if not -extent <= k < extent:
            raise IndexError(f"index {k} is outside dim {d} of shape {shape}")
        keys[d] = operator.index(k) % extent
    return keys


def _as_slice(part: range | int) -> slice:
    """With no end counted from the back, which padding would move."""
    if isinstance(part, int):
        return slice(part, part + 1)
    if not part:
        return slice(0, 0)
    return slice(part.start, part.stop if part.stop >= 0 else None, part.step)


def _whole_blocks(part: range | int, q: QuantizedTensor) -> slice:
    block, k = q.scheme.block_size, q.shape[q.axis]
    if isinstance(part, int):
        raise QuantizationError(
            f"dim {q.axis} is stored in blocks of {block}, so it takes a slice and not the index "
            f"{part}; for one value, call locate"
        )
    if not part:
        return slice(0, 0)
    if part.step != 1 or part.start % block or (part.stop % block and part.stop != k):
        step = f":{part.step}" * (part.step != 1)
        raise QuantizationError(
            f"{part.start}:{part.stop}{step} of dim {q.axis} cuts the {block}-value blocks; "
            f"take a run whose ends are multiples of {block}"
        )
    return slice(part.start // block, -(-part.stop // block))


def _checked_join(parts: list[QuantizedTensor], axis: int) -> int:
    """Returns the axis, counted from 0."""
    first = parts[0]
    if not -first.ndim <= integer(axis, "axis") < first.ndim:
        raise QuantizationError(f"axis {axis} is not a dim of shape {first.shape}")
    axis = int(axis % first.ndim)

    def outline(q: QuantizedTensor) -> object:
        return q.scheme, q.ndim, q.shape[:axis], q.shape[axis + 1 :]

    for i, q in enumerate(parts):
        if outline(q) != outline(first):
            raise QuantizationError(
                f"cannot join {first} and {q} along axis {axis}: "
                "their schemes, blocks' axes and other extents must agree"
            )
        if axis == q.axis and i < len(parts) - 1 and q.shape[axis] % q.scheme.block_size:
            raise QuantizationError(
                f"tensor {i} has k={q.shape[axis]}, which ends inside a "
                f"{q.scheme.block_size}-value block; only the last one may"
            )
    _check_divides(parts)
    return axis


def _joined_factor(parts: list[QuantizedTensor], axis: int) -> NDArray[np.float32]:
    first = parts[0]
    factors = [_factor_by_dim(q) for q in parts]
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
