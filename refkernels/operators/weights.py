"""A `QuantizedTensor` as an operator takes it: three tensors, and a string that states the rest."""

import json
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from layoutalg import Layout, QuantizedTensor
from refkernels.dispatch import tensors
from refkernels.errors import MatmulError

_MAX_WEIGHTS = 8192
_weights: dict[Any, QuantizedTensor] = {}


class Statement(NamedTuple):
    """The fields of a `QuantizedTensor` that are not buffers."""

    scheme_name: str
    shape: tuple[int, ...]
    axis: int
    divides: bool
    layout: Layout
    scale_layout: Layout


def written(q: QuantizedTensor | Statement) -> str:
    """JSON, which exported programs and state dicts hold: a later release must read it."""
    layouts = ([layout.dims, layout.base] for layout in (q.layout, q.scale_layout))
    return json.dumps([q.scheme_name, q.shape, q.axis, q.divides, *layouts], separators=(",", ":"))


@lru_cache(maxsize=1024)
def read(statement: str) -> Statement:
    try:
        scheme, shape, axis, divides, *layouts = json.loads(statement)
        codes, scales = (Layout(dims, base=base) for dims, base in layouts)
        return Statement(scheme, tuple(shape), axis, divides, codes, scales)
    except (ValueError, TypeError) as error:
        raise MatmulError(
            f"{statement[:60]!r} does not state a quantized tensor: {error}"
        ) from None


def transposed(tensor_scale: torch.Tensor, statement: str) -> tuple[torch.Tensor, str]:
    """Those of `q.T`, whose codes and scales are the same."""
    q = read(statement)
    *batch, rows, columns = range(len(q.shape))
    order = [*batch, columns, rows]
    flipped = q._replace(
        shape=tuple(q.shape[d] for d in order),
        axis=order.index(q.axis),
        layout=q.layout.T,
        scale_layout=q.scale_layout.T,
    )
    return tensor_scale.mT if tensor_scale.ndim else tensor_scale, written(flipped)


def quantized(
    packed: torch.Tensor, scales: torch.Tensor, tensor_scale: torch.Tensor, statement: str
) -> QuantizedTensor:
    """A view that owns no memory, so it is remembered by its addresses."""
    key = (
        statement, packed.device,
        packed.data_ptr(), packed.nbytes, scales.data_ptr(), scales.nbytes,
        tensor_scale.data_ptr(), tensor_scale.shape, tensor_scale.stride(), tensor_scale.dtype,
    )  # fmt: skip
    q = _weights.get(key)
    if q is None:
        if len(_weights) >= _MAX_WEIGHTS:
            _weights.clear()
        q = _weights[key] = holding(
            statement, *map(tensors.borrowed, (packed, scales, tensor_scale))
        )
    return q


def holding(statement: str, packed: Any, scales: Any, tensor_scale: Any) -> QuantizedTensor:
    stated = read(statement)._asdict()
    return QuantizedTensor(packed=packed, scales=scales, tensor_scale=tensor_scale, **stated)


def as_tensor(array: Any) -> torch.Tensor:
    """A NumPy or CuPy array's memory, or a copy if it has a negative stride."""
    if min(array.strides, default=0) < 0:
        array = array.copy()
    if array.dtype.kind in "biuf" and array.dtype.isbuiltin != 2:
        return torch.from_dlpack(array)
    # DLPack does not carry the types of ml_dtypes, so they travel as integers.
    bits = torch.from_dlpack(array.view(np.dtype(f"i{array.itemsize}")))
    return bits.view(getattr(torch, array.dtype.name))
