"""`matmul`, `linear` and `plan`."""

from typing import Any

from numpy.typing import DTypeLike

from layoutalg import QuantizedTensor
from refkernels import calls
from refkernels.errors import MatmulError
from refkernels.planning.plan import Plan
from refkernels.planning.strategies import Strategy


def matmul(
    a: Any,
    b: Any,
    *,
    out: Any = None,
    out_dtype: DTypeLike | None = None,
    accumulate: bool = False,
    strategy: Strategy | None = None,
    device: str | None = None,
) -> Any:
    """`a @ b` by `numpy.matmul`'s rules, where either operand may be a `QuantizedTensor`.

    CuPy operands run on the GPU's current stream and NumPy operands on the CPU, unless `device` is
    an emulated card such as "emulator:sm_90". The result is `out`, or a new array of `out_dtype`,
    which defaults to the float operand's. `accumulate` adds to `out`. `strategy` is None to choose
    without measuring, "autotune", one of `strategy_names()`, or a `FewRows` or `ManyRows`.
    PyTorch tensors work too, and give one.

    >>> import layoutalg, numpy as np
    >>> q = layoutalg.quantize(np.ones((3, 32), np.float32))
    >>> matmul(np.ones((1, 32), np.float16), q.T)
    array([[32., 32., 32.]], dtype=float16)
    """
    return calls.multiply(a, b, None, out, (out_dtype, accumulate, strategy, device, ("a", "b")))


def linear(
    x: Any,
    q: QuantizedTensor,
    bias: Any = None,
    *,
    out: Any = None,
    out_dtype: DTypeLike | None = None,
    strategy: Strategy | None = None,
    device: str | None = None,
) -> Any:
    """`x @ q.T + bias` for an `[n, k]` weight, rounded once. The options are `matmul`'s."""
    if not isinstance(q, QuantizedTensor) or len(q.shape) != 2:
        raise MatmulError(
            f"linear takes an [n, k] QuantizedTensor, not {calls.what(q)}; see layoutalg.quantize"
        )
    if getattr(x, "shape", q.shape)[-1:] != q.shape[1:]:
        raise MatmulError(
            f"x has shape {x.shape}, and a weight of shape {q.shape} needs k={q.shape[1]}"
        )
    return calls.multiply(x, q.T, bias, out, (out_dtype, False, strategy, device, ("x", "q")))


def plan(
    a: Any,
    b: Any,
    *,
    bias: Any = None,
    out: Any = None,
    out_dtype: DTypeLike | None = None,
    accumulate: bool = False,
    strategy: Strategy | None = None,
    device: str | None = None,
) -> Plan:
    """What `matmul` would do with these arguments. Nothing is compiled, timed or run.

    Operands may be `placeholder`s, and `device` may name a card, such as "H100". The plan of
    `linear(x, q, bias)` is `plan(x, q.T, bias=bias)`.
    """
    return calls.plan(
        a, b, bias, out, calls.Options(out_dtype, accumulate, strategy, device, ("a", "b"))
    )
