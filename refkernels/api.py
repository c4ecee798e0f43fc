"""`matmul`, `linear`, `grouped_linear`, `contract` and `plan`."""

from typing import Any

from numpy.typing import DTypeLike

from layoutalg import QuantizedTensor
from refkernels.dispatch import calls
from refkernels.dispatch.tensors import is_tensor
from refkernels.errors import MatmulError
from refkernels.kernels.routine import Strategy
from refkernels.planning.plan import Plan
from refkernels.problem.semirings import SUM_PRODUCT


def matmul(
    a: Any,
    b: Any,
    *,
    out: Any = None,
    out_dtype: DTypeLike | None = None,
    accumulate: bool = False,
    semiring: str = SUM_PRODUCT,
    strategy: Strategy | None = None,
    device: str | None = None,
) -> Any:
    """`a @ b` by `numpy.matmul`'s rules, where either operand may be a `QuantizedTensor`.

    CuPy operands run on the GPU's current stream and NumPy operands on the CPU, unless `device` is
    an emulated card such as "emulator:sm_90". The result is `out`, or a new array of `out_dtype`,
    which defaults to the float operand's. `accumulate` folds it into what `out` holds. Under the
    semirings "min-sum" and "max-sum", an element is the least or greatest `a[i, k] + b[k, j]`.
    `strategy` is None to choose without measuring, "autotune", one of `strategy_names()`, or a
    blueprint. PyTorch tensors work too, and give one.

    >>> import layoutalg, numpy as np
    >>> q = layoutalg.quantize(np.ones((3, 32), np.float32))
    >>> matmul(np.ones((1, 32), np.float16), q.T)
    array([[32., 32., 32.]], dtype=float16)
    """
    options = out_dtype, accumulate, strategy, device, ("a", "b"), semiring
    return (_operators() if is_tensor(a, b, out) else calls).multiply(a, b, None, out, options)


def contract(
    pattern: str,
    a: Any,
    b: Any,
    *,
    out: Any = None,
    out_dtype: DTypeLike | None = None,
    accumulate: bool = False,
    semiring: str = SUM_PRODUCT,
    strategy: Strategy | None = None,
    device: str | None = None,
) -> Any:
    """A product over named axes, read where the operands lie. The options are `matmul`'s.

    The axes that the result lacks are summed, and both operands must list them in one order.
    Parentheses name several axes of one dim.

    >>> import layoutalg, numpy as np
    >>> x, q = np.ones((1, 2, 16), np.float16), layoutalg.quantize(np.ones((3, 32), np.float32))
    >>> contract("M KB KI, N (KB KI) -> M N", x, q)
    array([[32., 32., 32.]], dtype=float16)
    """
    if pattern is None:
        raise MatmulError("contract needs a pattern, such as 'M K, K N -> M N'")
    options = out_dtype, accumulate, strategy, device, ("a", "b"), semiring, pattern
    return (_operators() if is_tensor(a, b, out) else calls).multiply(a, b, None, out, options)


def linear(
    x: Any,
    q: QuantizedTensor,
    bias: Any = None,
    *,
    activations: str | None = None,
    out: Any = None,
    out_dtype: DTypeLike | None = None,
    strategy: Strategy | None = None,
    device: str | None = None,
) -> Any:
    """`x @ q.T + bias` for an `[n, k]` weight, rounded once.

    `activations="int8"` allows rounding x to 8 bits, with a factor for each 16 values. On the CPU
    that is about twice as fast from four rows on, at a relative error of about 0.5%. A device with
    no such kernel gives the exact product. The other options are `matmul`'s.
    """
    if not isinstance(q, QuantizedTensor) or len(q.shape) != 2:
        raise MatmulError(
            f"linear takes an [n, k] QuantizedTensor, not {calls.what(q)}; see layoutalg.quantize"
        )
    if getattr(x, "shape", q.shape)[-1:] != q.shape[1:]:
        raise MatmulError(
            f"x has shape {x.shape}, and a weight of shape {q.shape} needs k={q.shape[1]}"
        )
    options = out_dtype, False, strategy, device, ("x", "q"), SUM_PRODUCT, None, activations
    if is_tensor(x, bias, out):
        return _operators().multiply(x, q, bias, out, options, transposed=True)
    return calls.multiply(x, q.T, bias, out, options)


def grouped_linear(
    x: Any,
    q: QuantizedTensor,
    experts: Any = None,
    bias: Any = None,
    *,
    mix: Any = None,
    offsets: Any = None,
    activations: str | None = None,
    out: Any = None,
    out_dtype: DTypeLike | None = None,
    strategy: Strategy | None = None,
    device: str | None = None,
) -> Any:
    """Each token through the experts that it is sent to: `x[t] @ q[e].T + bias[e]`.

    `q` is an `[experts, n, k]` stack, `experts` holds int32 ids `[tokens, top_k]`, and `bias` is
    `[experts, n]`. x is `[tokens, k]`, or `[tokens, top_k, k]` with a row for each slot. The result
    is `[tokens, top_k, n]`, or with the weights `mix`, `[tokens, top_k]`, its weighted sum
    `[tokens, n]`. An id out of range gives zeros, bias included. The ids are never read by the
    host of a GPU. The other options are `linear`'s.

    Rows that are already sorted take int32 `offsets` in place of `experts`: expert `e` gets the
    rows from `offsets[e]` up to `offsets[e + 1]`, and the result is `[rows, n]`.

    >>> import layoutalg, numpy as np
    >>> q = layoutalg.stack([layoutalg.quantize(np.full((1, 16), w)) for w in (1.0, 3.0)])
    >>> grouped_linear(np.ones((1, 16), np.float16), q, np.int32([[1, 0, -1]]))[..., 0]
    array([[48., 16.,  0.]], dtype=float16)
    """
    if not isinstance(q, QuantizedTensor) or len(q.shape) != 3:
        raise MatmulError(
            f"grouped_linear takes an [experts, n, k] QuantizedTensor, not {calls.what(q)}; "
            "see layoutalg.stack"
        )
    options = out_dtype, False, strategy, device, ("x", "q"), SUM_PRODUCT, None, activations
    routed = experts, offsets, mix
    if is_tensor(x, bias, out, *routed):
        return _operators().multiply(x, q, bias, out, options, routed, transposed=True)
    return calls.multiply(x, q.T, bias, out, options, routed)


def plan(
    a: Any,
    b: Any,
    *,
    bias: Any = None,
    pattern: str | None = None,
    experts: Any = None,
    mix: Any = None,
    offsets: Any = None,
    activations: str | None = None,
    out: Any = None,
    out_dtype: DTypeLike | None = None,
    accumulate: bool = False,
    semiring: str = SUM_PRODUCT,
    strategy: Strategy | None = None,
    device: str | None = None,
) -> Plan:
    """The plan that `matmul` would follow. Nothing is compiled, timed or run.

    Operands may be `placeholder`s, and `device` may name a card, such as "H100". The plan of
    `linear(x, q, bias)` is `plan(x, q.T, bias=bias)`, `grouped_linear`'s adds its `experts`, `mix`
    or `offsets` to that, and `contract`'s takes its `pattern`.
    """
    options = calls.Options(
        out_dtype, accumulate, strategy, device, ("a", "b"), semiring, pattern, activations
    )
    routed = experts, offsets, mix
    if all(operand is None for operand in routed):
        return calls.plan(a, b, bias, out, options, None)
    if accumulate or semiring != SUM_PRODUCT or pattern is not None:
        raise MatmulError("a grouped product takes no accumulate, no semiring and no pattern")
    return calls.plan(a, b, bias, out, options, routed)


def _operators() -> Any:
    from refkernels import operators  # which imports torch

    return operators
