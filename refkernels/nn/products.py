"""The PyTorch functions that run on a packed weight's buffers."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad

from refkernels.nn.packed import PackedWeight, aten, handles
from refkernels.nn.wrapper import Wrapper
from refkernels.operators import eager, library, weights


def linear(
    x: Tensor, weight: Any, bias: Any = None, out_dtype: Any = None, *, transposed: bool = False
) -> Any:
    """`x @ weight.T + bias` in x's dtype. A `transposed` weight is `[k, n]`."""
    if eager.can_skip_dispatcher(x, bias):
        how = out_dtype, transposed, weight.activations, weight.packed.data_ptr()
        if (last := weight.last_call)[0] != how:
            q = weights.borrow(*weight.operands(transposed=transposed))
            options = out_dtype, None, None, weight.activations
            last = weight.last_call = how, eager.Multiplier(q.T, options)
        return last[1].run(x, bias)
    x = _autocast(x)
    if _is_transformed():
        floats = weight.clone().to(x.dtype)
        y = x @ (floats if transposed else floats.mT)
        return (y if bias is None else y + bias).to(out_dtype or x.dtype)
    operands = PackedWeight.operands(weight, transposed=transposed)  # Dynamo traces no method
    options = out_dtype, None, None, weight.activations
    return library.call(library.linear, x, *operands, bias, *options)


def grouped_linear(
    x: Tensor, stack: Any, ids: Tensor, bias: Any, mix: Any = None, out_dtype: Any = None,
    *, transposed: bool = False,
) -> Any:  # fmt: skip
    """`refkernels.grouped_linear` by a packed stack. A `transposed` one is `[experts, k, n]`."""
    if type(stack) is not PackedWeight:
        y = _multiply_floats(x, stack.mT if transposed else stack, ids, bias)
        return (y if mix is None else (y * mix[..., None]).sum(1)).to(out_dtype or y.dtype)
    if ids.dtype == torch.int64:  # as topk gives them. One that is out of range must stay so.
        ids = ids.clamp(-1, 2**31 - 1).int()
    operands = *PackedWeight.operands(stack, transposed=transposed), bias, ids, None, mix
    options = out_dtype, None, None, stack.activations
    return library.call(library.grouped_linear, _autocast(x), *operands, *options)


def _multiply_floats(x: Tensor, stack: Tensor, ids: Tensor, bias: Any) -> Tensor:
    """Each slot's product by a stack that has become floats, in order to be trained."""
    rows = (x[:, None] if x.ndim == 2 else x).expand(*ids.shape, -1)
    y = x.new_zeros(*ids.shape, stack.shape[1])
    for expert, matrix in enumerate(stack.to(x.dtype)):
        sent = ids == expert
        y[sent] = (rows[sent] @ matrix.T + (0 if bias is None else bias[expert])).to(y.dtype)
    return y


def find_owners(x: Tensor) -> Tensor:
    """The ids of `[experts, rows, k]` inputs, flattened. A row of zeros goes to no expert."""
    owners = torch.arange(len(x), dtype=torch.int32, device=x.device)
    return torch.where(x.any(-1), owners[:, None], -1).reshape(-1, 1)


def _autocast(x: Tensor) -> Tensor:
    """Cast x as `torch.autocast` would for a layer of floats."""
    kind = "cuda" if x.is_cuda else "cpu"
    if torch.is_autocast_enabled(kind) and x.is_floating_point() and x.dtype != torch.float64:
        return x.to(torch.get_autocast_dtype(kind))
    return x


def _is_transformed() -> bool:
    """Whether forward mode or `torch.func` is at work. They need PyTorch's own product."""
    return bool(forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active())


def _is_packed(weight: Any, ndim: int, x: Any) -> bool:
    """Whether this is a packed weight of so many dims, and x is not one."""
    return type(weight) is PackedWeight and weight.rank == ndim and not issubclass(type(x), Wrapper)


@handles(F.linear, aten.linear.default)
def _linear(input: Any, weight: Any, bias: Any = None, *, out: Any = None) -> Any:
    if out is not None or not _is_packed(weight, 2, input):
        return NotImplemented
    return linear(input, weight, bias)


@handles(torch.addmm, aten.addmm.default)
def _addmm(input: Any, mat1: Any, mat2: Any, **others: Any) -> Any:
    if others or not _is_packed(mat2, 2, mat1) or mat1.ndim != 2:
        return NotImplemented
    if input.shape != mat2.shape[1:]:
        return input + linear(mat1, mat2, transposed=True)
    return linear(mat1, mat2, input, transposed=True)


@handles(torch.matmul, Tensor.matmul, Tensor.__matmul__, aten.matmul.default)
@handles(aten.mm.default, aten.mv.default, aten.bmm.default)
def _matmul(input: Any, other: Any, **others: Any) -> Any:
    if others:
        return NotImplemented
    if _is_packed(other, 2, input):
        return linear(input, other, transposed=True)
    if _is_packed(input, 2, other):
        return linear(other, input) if other.ndim == 1 else linear(other.mT, input).mT
    if _is_packed(other, 3, input) and input.ndim == 3 and len(input) == len(other):
        return _batched(input, other)
    return NotImplemented


@handles(torch.bmm, Tensor.bmm)
def _batched(input: Any, mat2: Any, **others: Any) -> Any:
    if others or _is_transformed() or not _is_packed(mat2, 3, input) or len(input) != len(mat2):
        return NotImplemented
    if torch.is_grad_enabled() and input.requires_grad:  # a row of zeros has a gradient too
        ids = find_owners(torch.ones_like(input[..., :1]))
    else:
        ids = find_owners(input)
    y = grouped_linear(input.flatten(0, 1), mat2, ids, None, transposed=True)
    return y.view(*input.shape[:2], y.shape[-1])


@handles(aten.embedding.default)
def _embedding(weight: Any, indices: Tensor, *_: Any) -> Any:
    if not _is_packed(weight, 2, indices) or weights.read_statement(weight.statement).axis != 1:
        return NotImplemented
    return library.decode(*weight.operands(), weight.dtype, indices)
