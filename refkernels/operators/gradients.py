"""The gradients of x, the bias and the mixing weights. Codes and scales are frozen.

A gradient is the same operator by the transposed weights, so it can be differentiated again. It is
exact even where the forward pass rounded x to int8.
"""

from typing import Any

import torch
from torch import Tensor

from refkernels.operators.library import LIBRARY, grouped_linear, linear
from refkernels.operators.weights import read_statement, transpose_scale, transpose_statement


def _keep_linear(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, packed, scales, tensor_scale, ctx.statement, _, _, _, ctx.device, _ = inputs
    ctx.dtype = x.dtype
    ctx.save_for_backward(packed, scales, tensor_scale)


def _backward_linear(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    packed, scales, tensor_scale = ctx.saved_tensors
    weight = packed, scales, transpose_scale(tensor_scale), transpose_statement(ctx.statement)
    grads: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
    if ctx.needs_input_grad[0]:
        grads[0] = linear(grad, *weight, None, ctx.dtype, None, ctx.device)
    if any(ctx.needs_input_grad[5:6]):  # arguments left at their defaults are not listed
        grads[5] = grad.reshape(-1, grad.shape[-1]).sum(0)
    return tuple(grads)


def _keep_grouped(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.statement, ctx.device = inputs[4], inputs[-2]
    ctx.save_for_backward(*inputs[:4], *inputs[5:9])


def _backward_grouped(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, packed, scales, tensor_scale, bias, ids, offsets, mix = ctx.saved_tensors
    if ids is None:
        rows = torch.arange(len(x), dtype=torch.int32, device=x.device)
        ids = torch.searchsorted(offsets, rows, right=True, out_int32=True)[:, None] - 1
    experts, options = read_statement(ctx.statement).shape[0], (None, None, ctx.device)
    known = (ids >= 0) & (ids < experts)
    grad = grad if grad.ndim == 3 else grad[:, None]
    by_pair = torch.where(known[..., None], grad if mix is None else grad * mix[..., None], 0)
    grads: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
    if ctx.needs_input_grad[0]:
        weight = packed, scales, transpose_scale(tensor_scale), transpose_statement(ctx.statement)
        add_slots = by_pair.new_ones(ids.shape) if x.ndim == 2 else None
        grads[0] = grouped_linear(by_pair, *weight, None, ids, None, add_slots, *options)
    if ctx.needs_input_grad[5]:
        place = torch.where(known, ids, 0).flatten()
        grads[5] = by_pair.new_zeros(bias.shape).index_add(0, place, by_pair.flatten(0, 1))
    if ctx.needs_input_grad[8]:
        weight = packed, scales, tensor_scale, ctx.statement
        grads[8] = (grouped_linear(x, *weight, bias, ids, None, None, *options) * grad).sum(-1)
    return tuple(grads)


torch.library.register_autograd(linear, _backward_linear, setup_context=_keep_linear, lib=LIBRARY)
torch.library.register_autograd(
    grouped_linear, _backward_grouped, setup_context=_keep_grouped, lib=LIBRARY
)
