"""The operators: their schemas, their kernels, and the shapes that they give under tracing.

`linear` and `grouped_linear` have gradients. `product` and `product_into` take every other call.
Exported programs hold these schemas, so an argument may only be added, last and with a default.
"""

import json
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from layoutalg import QuantizedTensor, Scheme
from refkernels.devices.cpu.device import Cpu
from refkernels.dispatch import calls, tensors
from refkernels.kernels.routine import Strategy
from refkernels.operators import weights
from refkernels.problem import VECTOR_BYTES
from refkernels.problem.product import FLOATS, Dense, Quantized

_WEIGHT = "Tensor packed, Tensor scales, Tensor tensor_scale, str statement"
_OPTIONS = "ScalarType? out_dtype=None, str? strategy=None, str? device=None"
_NAMES = ("x", "q")
_MAX_SHORTCUTS = 8192
_TORCH_TYPES = {dtype: getattr(torch, dtype.name) for dtype in FLOATS}

blueprints: dict[str, Strategy] = {}
"""Those that calls have passed, under the text by which an operator gets them."""


def _run(like: Tensor, a: Any, b: Any, bias: Any, out: Any, options: Any, routed: Any) -> Any:
    """Tensors go as pointers. PyTorch allocates the result, so its allocator knows the stream."""

    def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        nonlocal out
        out = like.new_empty(shape, dtype=_TORCH_TYPES[dtype])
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
    return x if x is None or type(x) is QuantizedTensor else tensors.borrowed(x)


def _options(out_dtype: Any = None, strategy: Any = None, device: Any = None) -> tuple[Any, ...]:
    return out_dtype, False, blueprints.get(strategy, strategy), device, _NAMES


def _linear(
    x: Tensor, packed: Tensor, scales: Tensor, tensor_scale: Tensor, statement: str,
    bias: Tensor | None = None, *options: Any,
) -> Any:  # fmt: skip
    """A small model makes hundreds of these calls for a token, each with cold caches, so on the CPU
    a call that has been seen before goes straight to its kernel."""
    address = x.data_ptr()
    key = x.is_cpu and (
        statement, options, x.shape, x.stride(), x.dtype, address & 3,
        packed.data_ptr(), packed.nbytes, scales.data_ptr(), scales.nbytes,
        tensor_scale.data_ptr(), tensor_scale.nbytes,
        bias is None or (bias.data_ptr(), bias.shape, bias.stride(), bias.dtype),
    )  # fmt: skip
    if shortcut := calls.shortcuts.get(key):
        kernel, shape, dtype, _ = shortcut
        y = x.new_empty(shape) if dtype is None else x.new_empty(shape, dtype=dtype)
        kernel(address, 0 if bias is None else bias.data_ptr(), y.data_ptr())
        return y
    w, stated = weights.quantized(packed, scales, tensor_scale, statement).T, _options(*options)
    y = _run(x, x, w, bias, None, stated, None)
    if key:
        plan, device = calls.looked_up(_view(x), w, _view(bias), None, stated, None)
        if isinstance(device, Cpu) and (kernel := device.by_address(plan, w)):
            if len(calls.shortcuts) >= _MAX_SHORTCUTS:
                calls.shortcuts.clear()
            calls.shortcuts[key] = kernel, y.shape, None if y.dtype == x.dtype else y.dtype, plan
    return y


def _fake_linear(
    x: Tensor, packed: Tensor, scales: Tensor, tensor_scale: Tensor, statement: str,
    bias: Tensor | None = None, out_dtype: Any = None, *options: Any,
) -> Tensor:  # fmt: skip
    return x.new_empty((*x.shape[:-1], weights.read(statement).shape[0]), dtype=out_dtype)


def _grouped_linear(
    x: Tensor, packed: Tensor, scales: Tensor, tensor_scale: Tensor, statement: str,
    bias: Tensor | None, experts: Tensor | None, offsets: Tensor | None, mix: Tensor | None,
    *options: Any,
) -> Any:  # fmt: skip
    q = weights.quantized(packed, scales, tensor_scale, statement)
    return _run(x, x, q.T, bias, None, _options(*options), (experts, offsets, mix))


def _fake_grouped_linear(
    x: Tensor, packed: Tensor, scales: Tensor, tensor_scale: Tensor, statement: str,
    bias: Tensor | None, experts: Tensor | None, offsets: Tensor | None, mix: Tensor | None,
    out_dtype: Any = None, *options: Any,
) -> Tensor:  # fmt: skip
    rows = x.shape[:1] if experts is None or mix is not None else experts.shape
    return x.new_empty((*rows, weights.read(statement).shape[1]), dtype=out_dtype)


def _unpacked(operands: Sequence[Any], call: str) -> tuple[Any, ...]:
    """a and b with their statements, the bias, the options, and what routes the rows."""
    a, b, grouped, (out_dtype, accumulate, strategy, device, names, *rest) = json.loads(call)
    options = out_dtype, accumulate, blueprints.get(strategy, strategy), device, tuple(names), *rest
    routed = tuple(operands[7:]) if grouped else None
    return (*operands[:3], a), (*operands[3:6], b), operands[6], options, routed


def _product_into(out: Any, operands: Sequence[Any], call: str) -> Any:
    left, right, bias, options, routed = _unpacked(operands, call)
    a, b = (weights.quantized(*x) if x[3] else x[0] for x in (left, right))
    return _run(operands[0], a, b, bias, out, options, routed)


def _fake_product(operands: Sequence[Any], call: str) -> Any:
    """The rules are `plan`'s, which takes numbers, so each shape is traced by itself."""

    def dense(x: Any) -> Any:
        if x is None:
            return None
        shape, dtype = tuple(map(int, x.shape)), np.dtype(tensors.as_dtype(x.dtype))
        return Dense(shape, (0,) * len(shape), dtype, VECTOR_BYTES)

    def described(*parts: Any) -> Any:
        if not parts[3]:
            return dense(parts[0])
        q = weights.read(parts[3])
        stated = q.shape, q.axis, q.layout, q.scale_layout, q.divides
        return Quantized(
            *stated, dense(parts[0]), dense(parts[1]), dense(parts[2]), Scheme.named(q.scheme_name)
        )

    a, b, bias, options, routed = _unpacked(operands, call)
    anywhere = calls.Options(*options)._replace(strategy=None, device=None)
    routed = routed and tuple(map(dense, routed))
    product = calls.plan(described(*a), described(*b), dense(bias), None, anywhere, routed)
    return operands[0].new_empty(product.shape, dtype=_TORCH_TYPES[product.dtype])


def _into(out: Tensor, operands: Sequence[Any], call: str) -> None:
    _product_into(out, operands, call)


LIBRARY = torch.library.Library("refkernels", "DEF")
for _schema, _kernel, _fake in (
    (
        f"linear(Tensor x, {_WEIGHT}, Tensor? bias=None, {_OPTIONS}) -> Tensor",
        _linear,
        _fake_linear,
    ),
    (
        f"grouped_linear(Tensor x, {_WEIGHT}, Tensor? bias, Tensor? experts, Tensor? offsets, "
        f"Tensor? mix, {_OPTIONS}) -> Tensor",
        _grouped_linear,
        _fake_grouped_linear,
    ),
    (
        "product(Tensor?[] operands, str call) -> Tensor",
        partial(_product_into, None),
        _fake_product,
    ),
    ("product_into(Tensor(a!) out, Tensor?[] operands, str call) -> ()", _into, lambda *_: None),
):
    _name = LIBRARY.define(_schema, tags=(torch.Tag.pt2_compliant_tag,))
    LIBRARY.impl(_name, _kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"refkernels::{_name}", _fake, lib=LIBRARY)

linear = torch.ops.refkernels.linear.default
grouped_linear = torch.ops.refkernels.grouped_linear.default
product = torch.ops.refkernels.product.default
product_into = torch.ops.refkernels.product_into.default


def call(operator: Any, *arguments: Any) -> Any:
    """With gradients off it skips their Python layer, which costs as much as a small product."""
    if (
        torch.compiler.is_compiling()
        or torch.is_grad_enabled()
        or torch.is_inference_mode_enabled()
    ):
        return operator(*arguments)
    with torch._C._AutoDispatchBelowAutograd():
        return operator(*arguments)
