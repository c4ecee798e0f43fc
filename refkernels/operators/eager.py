"""The operators' implementations: they pass tensors to `calls` as pointers."""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import _C, Tensor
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


def can_skip_dispatcher(*operands: Tensor | None) -> bool:
    """Whether PyTorch's dispatcher would only pass a call on: nothing records or transforms it, and
    its tensors are plain memory on the CPU. The dispatcher costs as much as a small product."""
    if (
        is_compiling()
        or _C._len_torch_dispatch_stack()
        or _C._are_functorch_transforms_active()
        or _C._is_any_autocast_enabled()
        or _C._is_tracing()
        or forward_ad._current_level >= 0
    ):
        return False
    records = _C.is_grad_enabled()
    for x in operands:
        if x is not None and (
            type(x) not in _PLAIN or not x.is_cpu or x.is_neg() or (records and x.requires_grad)
        ):
            return False
    return True


class Multiplier:
    """`x @ w + bias` on the CPU, for one w. A call like the last goes straight to the C kernel.

    A model makes hundreds of these calls for a token. The caller keeps w's memory alive.
    """

    def __init__(self, w: Any, options: tuple[Any, ...]) -> None:
        self._w, self._options = w, _make_options(*options)
        self._last: tuple[Any, ...] = (None,) * 4

    def run(self, x: Tensor, bias: Tensor | None) -> Any:
        x_address, bias_address = x.data_ptr(), 0 if bias is None else bias.data_ptr()
        operands = (
            x.shape, x.stride(), x.dtype, x_address & 3, bias_address & 3,
            bias is None or (bias.shape, bias.stride(), bias.dtype),
        )  # fmt: skip
        if (last := self._last)[0] != operands:
            last = self._last = operands, *self._bind(x, bias)
        _, kernel, like, _ = last
        if kernel is None:
            return _run(x, x, self._w, bias, None, self._options, None)
        y = torch.empty_like(like)
        kernel(x_address, bias_address, y.data_ptr())
        return y

    def _bind(self, x: Tensor, bias: Tensor | None) -> tuple[Any, ...]:
        """The compiled kernel or None, a tensor like the result, and the plan that they need."""
        views = tensors.as_array(x), self._w, tensors.as_array(bias), None
        plan, device = calls.looked_up(*views, self._options, None)
        kernel = device.by_address(plan, self._w) if isinstance(device, Cpu) else None
        return kernel, _make_like(plan.shape, plan.dtype), plan


def find_multiplier(weight: Any, options: tuple[Any, ...] = ()) -> Multiplier:
    """The multiplier by an `[n, k]` weight: a `QuantizedTensor`, or a tensor of floats."""
    key = weight, options
    if isinstance(weight, Tensor):
        key = (weight.data_ptr(), weight.shape, weight.stride(), weight.dtype), options
    if (found := calls.shortcuts.get(key)) is None:
        if len(calls.shortcuts) >= _MAX_SHORTCUTS:
            calls.shortcuts.clear()
        found = calls.shortcuts[key] = Multiplier(_view(weight).T, options)
    return found


def linear(
    x: Tensor, packed: Tensor, scales: Tensor, tensor_scale: Tensor, statement: str,
    bias: Tensor | None = None, *options: Any,
) -> Any:  # fmt: skip
    _refuse_forward_mode()
    q = weights.borrow(packed, scales, tensor_scale, statement)
    if x.is_cpu and (bias is None or bias.is_cpu):
        return find_multiplier(q, options).run(x, bias)
    return _run(x, x, q.T, bias, None, _make_options(*options), None)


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


@lru_cache(maxsize=256)
def _make_like(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Tensor:
    """A tensor with no memory to speak of, for `empty_like`, the quickest way to allocate.

    Layers share it. Small blocks that each kept would keep `malloc` from reusing its large ones.
    """
    return torch.empty((), dtype=TORCH_TYPES[dtype], device="cpu").expand(shape)


def _refuse_forward_mode() -> None:
    if forward_ad._current_level >= 0:  # PyTorch would give the result a tangent of zero
        raise MatmulError("the operators have no forward-mode gradient; use reverse mode")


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
