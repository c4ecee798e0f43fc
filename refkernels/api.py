"""`matmul`, `linear` and `plan`: check the arguments, then plan and run."""

from math import gcd
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from layoutalg import QuantizedTensor
from layoutalg.quant.placement import is_on_gpu
from refkernels import devices
from refkernels.devices.base import Device
from refkernels.errors import MatmulError
from refkernels.planning.plan import Plan, make_plan
from refkernels.planning.product import Dense, Quantized
from refkernels.planning.splitting import FewRows
from refkernels.problem import VECTOR_BYTES


def matmul(
    a: Any,
    b: Any,
    *,
    out: Any = None,
    out_dtype: DTypeLike | None = None,
    accumulate: bool = False,
    strategy: FewRows | None = None,
    device: str | None = None,
) -> Any:
    """`a @ b` by `numpy.matmul`'s rules, where either operand may be a `QuantizedTensor`.

    CuPy operands run on the GPU's current stream and NumPy operands on the CPU, unless `device` is
    an emulated card such as "emulator:sm_90". The result is `out`, or a new array of `out_dtype`,
    which defaults to the float operand's. `accumulate` adds to `out`.

    >>> import layoutalg
    >>> q = layoutalg.quantize(np.ones((3, 32), np.float32))
    >>> matmul(np.ones((1, 32), np.float16), q.T)
    array([[32., 32., 32.]], dtype=float16)
    """
    return _multiply(a, b, None, out, out_dtype, accumulate, strategy, device, ("a", "b"))


def linear(
    x: Any,
    q: QuantizedTensor,
    bias: Any = None,
    *,
    out: Any = None,
    out_dtype: DTypeLike | None = None,
    strategy: FewRows | None = None,
    device: str | None = None,
) -> Any:
    """`x @ q.T + bias` for an `[n, k]` weight, rounded once. The options are `matmul`'s."""
    if not isinstance(q, QuantizedTensor) or q.ndim != 2:
        raise MatmulError(
            f"linear takes an [n, k] QuantizedTensor, not {_what(q)}; see layoutalg.quantize"
        )
    if getattr(x, "shape", q.shape)[-1:] != q.shape[1:]:
        raise MatmulError(
            f"x has shape {x.shape}, and a weight of shape {q.shape} needs k={q.shape[1]}"
        )
    return _multiply(x, q.T, bias, out, out_dtype, False, strategy, device, ("x", "q"))


def plan(
    a: Any,
    b: Any,
    *,
    out: Any = None,
    out_dtype: DTypeLike | None = None,
    accumulate: bool = False,
    strategy: FewRows | None = None,
    device: str | None = None,
) -> Plan:
    """What `matmul` would do with these arguments. Nothing is compiled or run."""
    return _prepare(a, b, None, out, out_dtype, accumulate, strategy, device, ("a", "b"))[0]


def _multiply(
    a: Any,
    b: Any,
    bias: Any,
    out: Any,
    out_dtype: DTypeLike | None,
    accumulate: bool,
    strategy: FewRows | None,
    device: str | None,
    names: tuple[str, str],
) -> Any:
    chosen, where = _prepare(a, b, bias, out, out_dtype, accumulate, strategy, device, names)
    if out is None:
        out = where.empty(chosen.shape, chosen.dtype)
    where.multiply(chosen, a, b, bias, out, accumulate)
    return out


def _prepare(
    a: Any,
    b: Any,
    bias: Any,
    out: Any,
    out_dtype: DTypeLike | None,
    accumulate: bool,
    strategy: FewRows | None,
    device: str | None,
    names: tuple[str, str],
) -> tuple[Plan, Device]:
    operands = dict(zip(names, (a, b), strict=True))
    operands |= {name: x for name, x in (("bias", bias), ("out", out)) if x is not None}
    for name, operand in operands.items():
        quantized = isinstance(operand, QuantizedTensor) and name in names
        if not (quantized or isinstance(operand, np.ndarray) or is_on_gpu(operand)):
            kinds = "NumPy or CuPy array" + ", or a QuantizedTensor" * (name in names)
            raise MatmulError(f"{name} must be a {kinds}, not {_what(operand)}")
    if not isinstance(strategy, FewRows | None):
        raise MatmulError(f"a strategy is None or a FewRows, not {strategy!r}")
    where = devices.resolve(device, operands)
    chosen = make_plan(
        _describe(a, where),
        _describe(b, where),
        None if bias is None else _dense(bias, where),
        None if out is None else _dense(out, where),
        None if out_dtype is None else _dtype(out_dtype),
        bool(accumulate),
        strategy,
        where.name,
        where.hardware,
        names,
    )
    if out is not None:
        _check_out(operands, where)
    return chosen, where


def _what(value: Any) -> str:
    return repr(value) if isinstance(value, QuantizedTensor) else f"a {type(value).__name__}"


def _dtype(given: DTypeLike) -> np.dtype[Any]:
    try:
        return np.dtype(given)
    except TypeError:
        raise MatmulError(f"out_dtype must be a NumPy float type, not {given!r}") from None


def _dense(array: Any, where: Device) -> Dense:
    return Dense(array.shape, array.strides, array.dtype, gcd(where.address(array), VECTOR_BYTES))


def _describe(x: Any, where: Device) -> Dense | Quantized:
    if not isinstance(x, QuantizedTensor):
        return _dense(x, where)
    buffers = (_dense(buffer, where) for buffer in (x.packed, x.scales, x.tensor_scale))
    return Quantized(x.shape, x.axis, x.layout, x.scale_layout, x.divides, *buffers)


def _check_out(operands: dict[str, Any], where: Device) -> None:
    out = operands["out"]
    if isinstance(out, np.ndarray) and not out.flags.writeable:
        raise MatmulError("out is read-only")
    target = _footprint(out, where)
    for name, x in operands.items():
        arrays = (x.packed, x.scales, x.tensor_scale) if isinstance(x, QuantizedTensor) else (x,)
        if name != "out" and any(np.shares_memory(target, _footprint(a, where)) for a in arrays):
            raise MatmulError(f"out shares memory with {name}, which would change while it is read")


def _footprint(array: Any, where: Device) -> Any:
    """A NumPy array at the same addresses, never read. CuPy's `shares_memory` synchronises."""
    if isinstance(array, np.ndarray):
        return array
    interface = {
        "version": 3,
        "data": (where.address(array) or 1, True),
        "shape": array.shape,
        "strides": array.strides,
        "typestr": f"|V{array.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
