"""`Deferred`: a weight that is not read yet, on its way between a checkpoint and a model.

transformers stacks, joins, cuts and transposes weights as it loads and saves them. A deferred
weight records those steps, and takes them when it is read: on the codes, if it is quantized.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

import layoutalg as la
from layoutalg import QuantizedTensor
from refkernels.nn.packed import aten
from refkernels.nn.wrapper import Wrapper


def _index(q: QuantizedTensor, dim: int, key: Any) -> QuantizedTensor:
    return q[(*[slice(None)] * (dim % q.ndim), key)]


def _transpose(q: QuantizedTensor, *dims: int) -> Any:
    return q.T if {d % q.ndim for d in dims} == {q.ndim - 2, q.ndim - 1} else None


_SAME_VALUES = aten._to_copy.default, aten.clone.default, aten.detach.default, aten.alias.default
_SPLITS = aten.split.Tensor, aten.split_with_sizes.default
_ON_CODES: dict[Any, Callable[..., Any]] = {
    aten.cat.default: lambda parts, dim=0: la.concatenate(parts, dim),
    aten.stack.default: lambda parts, dim=0: None if dim else la.stack(parts),
    aten.slice.Tensor: lambda q, dim=0, *ends: _index(
        q, dim, slice(*ends, *[None] * (3 - len(ends)))
    ),
    aten.squeeze.dim: lambda q, dim: _index(q, dim, 0) if q.shape[dim] == 1 else q,
    aten.squeeze.default: lambda q: q[tuple(0 if n == 1 else slice(None) for n in q.shape)],
    aten.transpose.int: _transpose,
}
"""Each step on quantized tensors. It gives None or raises if only floats can take it."""


class Deferred(Wrapper):
    read: Callable[[], Any]
    """Gives a `QuantizedTensor`, or floats on the host in the dtype that they are stored in."""
    sources: tuple[str, ...]
    """The names of the tensors that it is made of."""

    @classmethod
    def of(cls, name: str, shape: Any, read: Callable[[], Any]) -> Any:
        return cls.make(shape, torch.float32, "cpu", read=read, sources=(name,))

    def decode(self) -> Tensor:
        return _to_floats(self.read()).to(self.device, self.dtype).contiguous()

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = [x for x in tree_leaves(args) if isinstance(x, Tensor)]
        is_step = function in _ON_CODES or function in _SAME_VALUES or function in _SPLITS
        if not is_step or not all(isinstance(x, Deferred) for x in given):
            return super().__torch_dispatch__(function, types, args, kwargs)
        first, sources = given[0], tuple(name for x in given for name in x.sources)
        dtype, device = kwargs.get("dtype", first.dtype), kwargs.get("device", first.device)
        make = partial(cls.make, dtype=dtype, device=device, sources=sources)
        if function in _SAME_VALUES:
            return make(first.shape, read=first.read)
        like = function(*tree_map_only(Tensor, lambda x: torch.empty(x.shape, device="meta"), args))
        if function in _ON_CODES:
            return make(like.shape, read=partial(_apply, function, args))
        whole, dim = make(first.shape, read=cache(first.read)), args[2] if args[2:] else 0
        ends = accumulate((part.shape[dim] for part in like), initial=0)
        return [aten.slice.Tensor(whole, dim, *pair) for pair in pairwise(ends)]


def _apply(function: Any, args: Any) -> Any:
    args = tree_map_only(Deferred, lambda x: x.read(), args)
    if not any(isinstance(x, Tensor) for x in tree_leaves(args)):
        with suppress(la.QuantizationError):
            if (result := _ON_CODES[function](*args)) is not None:
                return result
    return function(*tree_map_only(QuantizedTensor, _to_floats, args))


def _to_floats(values: Any) -> Tensor:
    return torch.from_numpy(values.dequantize()) if isinstance(values, QuantizedTensor) else values
