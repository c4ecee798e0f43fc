"""The operators' implementations: they pass tensors to `calls` as pointers."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import _C, Tensor
from torch._C._dynamo.guards import TensorGuards
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from refkernels.devices.cpu.device import Cpu
from refkernels.dispatch import calls, tensors
from refkernels.errors import MatmulError
from refkernels.kernels.routine import Strategy
from refkernels.operators import weights
from refkernels.problem.product import FLOATS
from refkernels.problem.semirings import SUM_PRODUCT

_MAX_SHORTCUTS = 8192
_PLAIN = Tensor, torch.nn.Parameter
TORCH_TYPES = {dtype: getattr(torch, dtype.name) for dtype in FLOATS}

blueprints: dict[str, Strategy] = {}
"""The blueprints that calls have passed, under the text by which an operator gets them."""


def can_skip_dispatcher(x: Tensor, bias: Tensor | None) -> bool:
    """Whether PyTorch's dispatcher would only pass a call on: nothing records or transforms it, and
    its tensors are plain memory on the CPU. The dispatcher costs as much as a small product."""
    return not (
        is_compiling()
        or _C._len_torch_dispatch_stack()
        or _C._are_functorch_transforms_active()
        or _C._is_any_autocast_enabled()
        or _C._is_tracing()
        or forward_ad._current_level >= 0
        or type(x) not in _PLAIN
        or not x.is_cpu
        or x.is_neg()
        or (x.requires_grad and _C.is_grad_enabled())
        or (bias is not None and not can_skip_dispatcher(bias, None))
    )


def linear(
    x: Tensor, packed: Tensor, scales: Tensor, tensor_scale: Tensor, statement: str,
    bias: Tensor | None = None, *options: Any,
) -> Any:  # fmt: skip
    _refuse_forward_mode()
    q = weights.borrow(packed, scales, tensor_scale, statement)
    return _run_linear(q, x, q.T, bias, options)


def linear_of_floats(x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    """`linear` by an `[n, k]` weight of floats on the CPU. It is not an operator."""
    return _run_linear(_describe(weight), x, _view(weight).T, bias, ())


def bind_linear(
    x: Tensor, packed: Tensor, scales: Tensor, tensor_scale: Tensor, statement: str,
    bias: Tensor | None, *options: Any,
) -> Callable[[Tensor, Tensor | None], Tensor | None] | None:  # fmt: skip
    """Make a function of x and the bias that repeats a call which has skipped the dispatcher.

    The function returns None unless its tensors and PyTorch's modes are as they are now. Dynamo's
    guard checks most of that at once. A model makes hundreds of these calls for a token.
    """
    q = weights.borrow(packed, scales, tensor_scale, statement)
    if (shortcut := calls.shortcuts.get(_make_key(q, x, bias, options))) is None:
        return None
    given = [x] if bias is None else [x, bias]
    matches = TensorGuards(*given, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    has_bias, learns = bias is not None, any(tensor.requires_grad for tensor in given)
    codes, offset = packed.data_ptr(), x.data_ptr() & 3

    def repeat(x: Tensor, bias: Tensor | None) -> Tensor | None:
        if not (matches(x, bias) if has_bias else bias is None and matches(x)):
            return None
        if _C._len_torch_dispatch_stack() or _C._is_tracing() or forward_ad._current_level >= 0:
            return None
        if learns and _C.is_grad_enabled():
            return None
        if packed.data_ptr() != codes or (address := x.data_ptr()) & 3 != offset:
            return None
        y = torch.empty_like(shortcut[1])
        shortcut[0](address, 0 if bias is None else bias.data_ptr(), y.data_ptr())
        return y

    return repeat


def grouped_linear(
    x: Tensor, packed: Tensor, scales: Tensor, tensor_scale: Tensor, statement: str,
    bias: Tensor | None, experts: Tensor | None, offsets: Tensor | None, mix: Tensor | None,
    *options: Any,
) -> Any:  # fmt: skip
    q = weights.borrow(packed, scales, tensor_scale, statement)
    return _run(x, x, q.T, bias, None, _make_options(*options), (experts, offsets, mix))


def product(operands: Sequence[Any], call: str, out: Tensor | None = None) -> Any:
    # The dispatcher resolves lazily negated views for the other operators, and cannot for these.
    operands = [x if x is None else x.resolve_neg() for x in operands]
    left, right, bias, options, routed = read_call(operands, call)
    a, b = (weights.borrow(*x) if x[3] else x[0] for x in (left, right))
    return _run(operands[0], a, b, bias, out, options, routed)


def product_into(out: Tensor, operands: Sequence[Any], call: str) -> None:
    target = product(operands, call, out.resolve_neg())
    if out.is_neg():
        out.copy_(target)
    torch.autograd.graph.increment_version(out)


def read_call(operands: Sequence[Any], call: str) -> tuple[Any, ...]:
    """a and b with their statements, the bias, the options, and what routes the rows."""
    a, b, grouped, (out_dtype, accumulate, strategy, device, names, *rest) = json.loads(call)
    options = out_dtype, accumulate, blueprints.get(strategy, strategy), device, tuple(names), *rest
    routed = tuple(operands[7:]) if grouped else None
    return (*operands[:3], a), (*operands[3:6], b), operands[6], options, routed


def _make_options(
    out_dtype: Any = None, strategy: Any = None, device: Any = None, activations: Any = None
) -> tuple[Any, ...]:
    strategy = blueprints.get(strategy, strategy)
    return out_dtype, False, strategy, device, ("x", "q"), SUM_PRODUCT, None, activations


def _describe(x: Tensor) -> tuple[Any, ...]:
    return x.data_ptr(), x.shape, x.stride(), x.dtype


def _make_key(weight: Any, x: Tensor, bias: Tensor | None, options: Any) -> tuple[Any, ...]:
    added = bias is None or _describe(bias)
    return weight, options, x.shape, x.stride(), x.dtype, x.data_ptr() & 3, added


def _refuse_forward_mode() -> None:
    if forward_ad._current_level >= 0:  # PyTorch would give the result a tangent of zero
        raise MatmulError("the operators have no forward-mode gradient; use reverse mode")


def _run_linear(weight: Any, x: Tensor, w: Any, bias: Tensor | None, options: Any) -> Any:
    """`x @ w + bias`, where `weight` is w's key. A repeated CPU call goes straight to C."""
    key = x.is_cpu and _make_key(weight, x, bias, options)
    if shortcut := calls.shortcuts.get(key):
        y = torch.empty_like(shortcut[1])
        shortcut[0](x.data_ptr(), 0 if bias is None else bias.data_ptr(), y.data_ptr())
        return y
    options = _make_options(*options)
    y = _run(x, x, w, bias, None, options, None)
    if key:
        plan, device = calls.looked_up(_view(x), w, _view(bias), None, options, None)
        if isinstance(device, Cpu) and (kernel := device.by_address(plan, w)):
            if len(calls.shortcuts) >= _MAX_SHORTCUTS:
                calls.shortcuts.clear()
            like = y.new_empty(()).expand(y.shape)  # `empty_like` is the quickest way to allocate
            calls.shortcuts[key] = kernel, like, plan
    return y


def _run(like: Tensor, a: Any, b: Any, bias: Any, out: Any, options: Any, routed: Any) -> Any:
    """Multiply. PyTorch allocates the result, so that its allocator knows the stream."""
    _refuse_forward_mode()

    def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        nonlocal out
        out = like.new_empty(shape, dtype=TORCH_TYPES[dtype])
        return tensors.borrowed(out)

    routed = routed and tuple(map(_view, routed))
    call = _view(a), _view(b), _view(bias), _view(out), options, routed, empty
    if like.is_cuda:
        with tensors.on_stream_of(like):
            calls.multiply(*call)
    else:
        calls.multiply(*call)
    return out


def _view(x: Any) -> Any:
    return tensors.borrowed(x) if isinstance(x, Tensor) else x
