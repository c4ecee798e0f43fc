"""A `QuantizedTensor` as an operator takes it: three tensors and a statement.

The statement is a JSON text of the scheme, the shape and the layouts. States and exported programs
hold it, so every later release must read it.
"""

import json
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from layoutalg import Layout, QuantizedTensor
from refkernels.dispatch import tensors
from refkernels.errors import MatmulError

_MAX_VIEWS = 8192
_views: dict[Any, QuantizedTensor] = {}


class Statement(NamedTuple):
    """The fields of a `QuantizedTensor` that are not buffers."""

    scheme_name: str
    shape: tuple[int, ...]
    axis: int
    divides: bool
    layout: Layout
    scale_layout: Layout


def write_statement(q: QuantizedTensor | Statement) -> str:
    layouts = ([layout.dims, layout.base] for layout in (q.layout, q.scale_layout))
    return json.dumps([q.scheme_name, q.shape, q.axis, q.divides, *layouts], separators=(",", ":"))


@lru_cache(maxsize=1024)
def read_statement(statement: str) -> Statement:
    try:
        scheme, shape, axis, divides, *layouts = json.loads(statement)
        codes, scales = (Layout(dims, base=base) for dims, base in layouts)
        return Statement(scheme, tuple(shape), axis, divides, codes, scales)
    except (ValueError, TypeError, RecursionError) as error:
        raise MatmulError(
            f"{statement[:60]!r} does not state a quantized tensor: {error}"
        ) from None


@lru_cache(maxsize=1024)
def transpose_statement(statement: str) -> str:
    """The statement of `q.T`, whose codes and scales are the same."""
    q = read_statement(statement)
    *batch, rows, columns = range(len(q.shape))
    order = [*batch, columns, rows]
    flipped = q._replace(
        shape=tuple(q.shape[d] for d in order),
        axis=order.index(q.axis),
        layout=q.layout.T,
        scale_layout=q.scale_layout.T,
    )
    return write_statement(flipped)


def transpose_scale(tensor_scale: Tensor) -> Tensor:
    return tensor_scale.mT if tensor_scale.ndim else tensor_scale


def to_operands(q: QuantizedTensor) -> tuple[Tensor, Tensor, Tensor, str]:
    """Tensors that share q's buffers, and its statement."""
    return as_tensor(q.packed), as_tensor(q.scales), as_tensor(q.tensor_scale), write_statement(q)


def from_operands(packed: Any, scales: Any, tensor_scale: Any, statement: str) -> QuantizedTensor:
    """A checked tensor that shares these buffers, which are tensors or arrays."""
    packed, scales, tensor_scale = map(tensors.as_array, (packed, scales, tensor_scale))
    stated = read_statement(statement)._asdict()
    return QuantizedTensor(packed=packed, scales=scales, tensor_scale=tensor_scale, **stated)


def borrow(packed: Tensor, scales: Tensor, tensor_scale: Tensor, statement: str) -> QuantizedTensor:
    """`from_operands` for one call. The result owns no memory, so it is cached by address."""
    key = (
        statement, packed.device,
        packed.data_ptr(), packed.nbytes, scales.data_ptr(), scales.nbytes,
        tensor_scale.data_ptr(), tensor_scale.shape, tensor_scale.stride(), tensor_scale.dtype,
    )  # fmt: skip
    q = _views.get(key)
    if q is None:
        if len(_views) >= _MAX_VIEWS:
            _views.clear()
        packed, scales, tensor_scale = map(tensors.borrowed, (packed, scales, tensor_scale))
        q = _views[key] = from_operands(packed, scales, tensor_scale, statement)
    return q


def as_tensor(array: Any) -> Tensor:
    """A NumPy or CuPy array's memory, or a copy if it has a negative stride."""
    if min(array.strides, default=0) < 0:
        array = array.copy()
    if array.dtype.kind in "biuf" and array.dtype.isbuiltin != 2:
        return torch.from_dlpack(array)
    # DLPack does not carry the types of ml_dtypes, so they travel as integers.
    bits = torch.from_dlpack(array.view(np.dtype(f"i{array.itemsize}")))
    return bits.view(getattr(torch, array.dtype.name))
