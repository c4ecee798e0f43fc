"""The operators: their schemas, the shapes that they give under tracing, and how to call them.

`linear` and `grouped_linear` have gradients. `product` and `product_into` take every other call.
Exported programs hold these schemas, so an argument may only be added, last and with a default.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from layoutalg import Scheme
from refkernels.dispatch import calls, tensors
from refkernels.errors import MatmulError
from refkernels.operators import decoding, eager
from refkernels.operators.weights import read_statement
from refkernels.problem import VECTOR_BYTES
from refkernels.problem.product import Dense, Quantized

LIBRARY = torch.library.Library("refkernels", "DEF")
_WEIGHT = "Tensor packed, Tensor scales, Tensor tensor_scale, str statement"
_ROUTING = "Tensor? experts, Tensor? offsets, Tensor? mix"
_OPTIONS = "ScalarType? out_dtype=None, str? strategy=None, str? device=None, str? activations=None"


def _fake_linear(
    x: Tensor, packed: Tensor, scales: Tensor, tensor_scale: Tensor, statement: str,
    bias: Tensor | None = None, out_dtype: Any = None, *options: Any,
) -> Tensor:  # fmt: skip
    _check_meta(x, packed, bias)
    return x.new_empty((*x.shape[:-1], read_statement(statement).shape[0]), dtype=out_dtype)


def _fake_grouped_linear(
    x: Tensor, packed: Tensor, scales: Tensor, tensor_scale: Tensor, statement: str,
    bias: Tensor | None, experts: Tensor | None, offsets: Tensor | None, mix: Tensor | None,
    out_dtype: Any = None, *options: Any,
) -> Tensor:  # fmt: skip
    _check_meta(x, packed, bias, experts, offsets, mix)
    rows = x.shape[:1] if experts is None or mix is not None else experts.shape
    return x.new_empty((*rows, read_statement(statement).shape[1]), dtype=out_dtype)


def _fake_product(operands: Sequence[Any], call: str) -> Any:
    """The rules are `plan`'s, which takes numbers, so each shape is traced by itself."""

    def describe_floats(x: Any) -> Any:
        if x is None:
            return None
        shape, dtype = tuple(map(int, x.shape)), np.dtype(tensors.as_dtype(x.dtype))
        return Dense(shape, (0,) * len(shape), dtype, VECTOR_BYTES)

    def describe(*parts: Any) -> Any:
        packed, scales, tensor_scale = map(describe_floats, parts[:3])
        if not parts[3]:
            return packed
        q = read_statement(parts[3])
        stated = q.shape, q.axis, q.layout, q.scale_layout, q.divides
        return Quantized(*stated, packed, scales, tensor_scale, Scheme.named(q.scheme_name))

    _check_meta(*operands)
    a, b, bias, options, routed = eager.read_call(operands, call)
    anywhere = calls.Options(*options)._replace(strategy=None, device=None)
    routed = routed and tuple(map(describe_floats, routed))
    plan = calls.plan(describe(*a), describe(*b), describe_floats(bias), None, anywhere, routed)
    return operands[0].new_empty(plan.shape, dtype=eager.TORCH_TYPES[plan.dtype])


def _fake_product_into(out: Tensor, operands: Sequence[Any], call: str) -> None:
    _check_meta(out, *operands)


def _fake_decode(
    packed: Tensor, scales: Tensor, tensor_scale: Tensor, statement: str,
    dtype: torch.dtype, rows: Tensor | None = None,
) -> Tensor:  # fmt: skip
    shape = read_statement(statement).shape
    return packed.new_empty(shape if rows is None else (*rows.shape, shape[1]), dtype=dtype)


def _check_meta(first: Tensor, *others: Tensor | None) -> None:
    """One meta operand sends a real call to the fake implementation, which computes nothing."""
    if not first.is_meta and any(x is not None and x.is_meta for x in others):
        raise MatmulError("an operand is on the meta device, so it has no values to multiply")


def _define(schema: str, implementation: Any, fake: Any) -> Any:
    name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    LIBRARY.impl(name, implementation, "CompositeExplicitAutograd")
    torch.library.register_fake(f"refkernels::{name}", fake, lib=LIBRARY)
    return getattr(torch.ops.refkernels, name).default


linear = _define(
    f"linear(Tensor x, {_WEIGHT}, Tensor? bias=None, {_OPTIONS}) -> Tensor",
    eager.linear,
    _fake_linear,
)
grouped_linear = _define(
    f"grouped_linear(Tensor x, {_WEIGHT}, Tensor? bias, {_ROUTING}, {_OPTIONS}) -> Tensor",
    eager.grouped_linear,
    _fake_grouped_linear,
)
product = _define("product(Tensor?[] operands, str call) -> Tensor", eager.product, _fake_product)
product_into = _define(
    "product_into(Tensor(a!) out, Tensor?[] operands, str call) -> ()",
    eager.product_into,
    _fake_product_into,
)
LIBRARY.impl("product_into", torch.library.fallthrough_kernel, "Negative")
decode = _define(
    f"decode({_WEIGHT}, ScalarType dtype, Tensor? rows=None) -> Tensor",
    decoding.decode,
    _fake_decode,
)


def call(operator: Any, *arguments: Any) -> Any:
    """Call an operator, past the layers of PyTorch that have nothing to do for it."""
    if operator is linear and eager.can_skip_dispatcher(arguments[0], arguments[5]):
        return eager.linear(*arguments)
    if (
        torch.compiler.is_compiling()
        or torch.is_grad_enabled()
        or torch.is_inference_mode_enabled()
    ):
        return operator(*arguments)
    with torch._C._AutoDispatchBelowAutograd():
        return operator(*arguments)
