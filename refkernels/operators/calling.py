"""Turns a call of `matmul` and its kin into an operator's. `torch.compile` traces this file."""

import ctypes
import json
from types import SimpleNamespace
from typing import Any, TypeVar, cast
from weakref import finalize

import numpy as np
import torch
from torch import Tensor

from layoutalg import QuantizedTensor
from layoutalg.quant.placement import is_on_gpu
from refkernels import devices
from refkernels.dispatch import calls, tensors
from refkernels.errors import MatmulError
from refkernels.kernels import registry
from refkernels.operators import eager, library, weights
from refkernels.problem.product import float_type
from refkernels.problem.semirings import SUM_PRODUCT

_Function = TypeVar("_Function")
_held = SimpleNamespace()
"""The compiler reads an object's attributes as they are, where it would copy a dict."""


def _constant(function: _Function) -> _Function:
    """Make the compiler run a function once, and compile again for other arguments."""
    return cast(_Function, torch.compiler.assume_constant_result(function))


def _find_object(address: int) -> Any:
    """The object with that `id`, which the caller holds.

    PyTorch 2.11 passes a constant function no object of ours, but does pass and guard its id.
    """
    return ctypes.cast(address, ctypes.py_object).value


def multiply(
    a: Any,
    b: Any,
    bias: Any,
    out: Any,
    options: tuple[Any, ...],
    routed: Any = None,
    *,
    transposed: bool = False,
) -> Any:
    """`calls.multiply`. With `transposed` it takes `b.T`, which a compiler could not trace."""
    given = calls.Options(*options)
    out_dtype, accumulate, strategy, device, names, semiring, pattern, activations = given
    if not isinstance(device, str | None):
        devices.resolve(device, {})  # which names the mistake
    dtype = None if out_dtype is None else _to_torch_dtype(out_dtype)
    strategy = strategy if isinstance(strategy, str | None) else _register_blueprint(id(strategy))
    left, bias = _flatten(a, names[0], False), _to_tensor(bias, "bias")
    experts, offsets, mix = routed or (None, None, None)
    routing = _to_tensor(experts, "experts"), _to_tensor(offsets, "offsets"), _to_tensor(mix, "mix")

    plain = out is None and not accumulate and semiring == SUM_PRODUCT and pattern is None
    if plain and isinstance(b, QuantizedTensor) and not isinstance(a, QuantizedTensor):
        weight = _flatten(b, names[1], not transposed)
        how = dtype, strategy, device, activations
        if routed:
            return library.call(library.grouped_linear, left[0], *weight, bias, *routing, *how)
        if len(b.shape) == 2:
            return library.call(library.linear, left[0], *weight, bias, *how)

    right = _flatten(b, names[1], transposed)
    operands, target = [*left[:3], *right[:3], bias, *routing], _to_tensor(out, "out")
    learned = [x for x in (*operands, target) if x is not None and x.requires_grad]
    if learned and torch.is_grad_enabled():
        raise MatmulError(
            "a gradient flows only through x by a quantized matrix or by experts, with no out=; "
            "call this product under torch.no_grad()"
        )
    rest = dtype, bool(accumulate), strategy, device, names, semiring, pattern, activations
    call = _write_call(left[3], right[3], routed is not None, rest)
    if target is None:
        return library.product(operands, call)
    library.product_into(target, operands, call)
    if not isinstance(out, Tensor) and min(out.strides, default=0) < 0:
        out[...] = tensors.as_array(target)  # which was a copy
    return out


def _flatten(x: Any, name: str, transposed: bool) -> tuple[Any, ...]:
    """Three tensors and a statement, of which floats need only the first."""
    if isinstance(x, QuantizedTensor):
        return tuple(getattr(_held, _hold_operands(id(x), transposed)))
    if x is None:
        raise MatmulError(f"{name} must be a tensor or a QuantizedTensor, not None")
    return _to_tensor(x, name), None, None, None


def _to_tensor(x: Any, name: str) -> Any:
    if x is None or isinstance(x, Tensor):
        return x
    if not (isinstance(x, np.ndarray) or is_on_gpu(x)):
        raise MatmulError(f"{name} must be a tensor, or a NumPy or CuPy array, not {calls.what(x)}")
    return weights.as_tensor(x)


@_constant
def _hold_operands(address: int, transposed: bool) -> str:
    """Keep a weight's operands in `_held` while the weight lives, and return their name there."""
    q = _find_object(address).T if transposed else _find_object(address)
    if not hasattr(_held, name := f"q{id(q)}"):
        setattr(_held, name, weights.to_operands(q))
        finalize(q, vars(_held).pop, name, None)
    return name


@_constant
def _to_torch_dtype(given: Any) -> Any:
    return getattr(torch, float_type(tensors.as_dtype(given), "out_dtype").name)


@_constant
def _register_blueprint(address: int) -> str:
    given = _find_object(address)
    eager.blueprints[repr(given)] = registry.find(given)[1]
    return repr(given)


@_constant
def _write_call(a: str | None, b: str | None, grouped: bool, options: tuple[Any, ...]) -> str:
    return json.dumps(
        [a, b, grouped, [tensors.as_dtype(options[0]), *options[1:]]], default=lambda _: 0
    )
