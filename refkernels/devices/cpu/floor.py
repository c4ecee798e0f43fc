"""The CPU's floor: NumPy, on weights that are decoded a strip of lines at a time."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from layoutalg import QuantizedTensor
from layoutalg.quant.tensor import decode_strips
from refkernels.problem.product import Product
from refkernels.problem.semirings import SEMIRINGS

_STRIP_VALUES = 2**19


def _choose_sum_type(*operands: Any) -> Any:
    """NVFP4 and MXFP4 take float64 too: in float32, NumPy would miss the kernels' error bound."""
    is_wide = any(
        x.scheme.value == "e2m1" if isinstance(x, QuantizedTensor) else x.dtype == np.float64
        for x in operands
    )
    return np.float64 if is_wide else np.float32


def multiply(product: Product, a: Any, b: Any, bias: Any, out: Any) -> None:
    sums = _choose_sum_type(a, b, out)
    ring, streamed = SEMIRINGS[product.semiring], product.streamed

    def dense(x: Any) -> Any:
        return (x.dequantize() if isinstance(x, QuantizedTensor) else x).astype(sums, copy=False)

    def write(target: Any, total: Any, part: Any) -> None:
        total = total if bias is None else total + bias[part].astype(sums)
        target[...] = ring.fold(total, target.astype(sums)) if product.accumulate else total

    if named := product.contraction:
        target = named.y.by_axis(out)
        total = ring.product(named.a.array(dense(a)), named.b.array(dense(b)))
        write(target, total.reshape(target.shape), ...)
        return
    if streamed is None:
        write(out, ring.product(dense(a), dense(b)), ...)
        return
    w, x = (a, dense(b)) if streamed == "a" else (b.T, dense(a))
    if x.ndim == 1:
        x, out = x[None], out[..., None, :]
    elif streamed == "a":
        x, out = x.swapaxes(-1, -2), out.swapaxes(-1, -2)
    x = np.broadcast_to(x, out.shape[:-2] + x.shape[-2:])
    stack = w.shape[:-2]
    for matrix in np.ndindex(*stack):
        batch = [slice(None) if extent == 1 else i for i, extent in zip(matrix, stack, strict=True)]
        rows = (..., *batch, slice(None))
        for lines, strip in decode_strips(w, matrix, _STRIP_VALUES):
            write(out[(*rows, lines)], ring.product(x[(*rows, slice(None))], strip.T), lines)


def multiply_grouped(x: Any, q: QuantizedTensor, bias: Any, out: Any, ids: Any) -> None:
    """Each slot's product, unmixed. Sorted rows have one slot each, and no dim for it."""
    sums = _choose_sum_type(x, q, out)
    rows = np.broadcast_to(x if x.ndim == 3 else x[:, None], (*ids.shape, q.shape[2]))
    y = out if out.ndim == 3 else out[:, None]
    y[...] = 0
    for expert in np.unique(ids[(ids >= 0) & (ids < q.shape[0])]).tolist():
        tokens, slots = np.nonzero(ids == expert)
        taken = rows[tokens, slots].astype(sums)
        for lines, strip in _decode_strips(q, expert):
            added = 0 if bias is None else bias[expert, lines].astype(sums)
            y[tokens, slots, lines] = taken @ strip.T + added


def _decode_strips(q: QuantizedTensor, expert: int) -> Iterable[tuple[slice, Any]]:
    """One expert in strips of lines, or whole if its blocks run across them."""
    if q.axis == 2:
        return decode_strips(q, (expert,), _STRIP_VALUES)
    return [(slice(None), q[expert].dequantize() if q.axis == 1 else q.dequantize()[expert])]
