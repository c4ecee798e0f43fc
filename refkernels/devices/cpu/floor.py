"""The CPU's floor: NumPy, on weights that are decoded a strip of lines at a time."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from layoutalg import QuantizedTensor
from layoutalg.quant.tensor import decode_strips
from refkernels.devices.base import Routed
from refkernels.errors import MatmulError
from refkernels.problem.product import Product
from refkernels.problem.semirings import SEMIRINGS

_STRIP_VALUES = 2**19


def multiply(product: Product, a: Any, b: Any, bias: Any, out: Any, routed: Routed) -> None:
    if routed:
        _multiply_grouped(a, b.T, bias, out, routed)
        return
    arrays = [x for x in (a, b, out) if isinstance(x, np.ndarray)]
    sums = np.float64 if any(x.dtype == np.float64 for x in arrays) else np.float32

    ring, streamed = SEMIRINGS[product.semiring], product.streamed

    def dense(x: Any) -> Any:
        return (x.dequantize() if isinstance(x, QuantizedTensor) else x).astype(sums, copy=False)

    def write(target: Any, total: Any, part: Any) -> None:
        total = total if bias is None else total + bias[part].astype(sums)
        target[...] = ring.fold(total, target.astype(sums)) if product.accumulate else total

    if named := product.contraction:
        target, total = (
            named.y.by_axis(out),
            ring.product(named.a.array(dense(a)), named.b.array(dense(b))),
        )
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


def ids_of(routed: tuple[Any, Any, Any], tokens: int) -> Any:
    """`[tokens, top_k]`, whether ids or offsets were given."""
    experts, offsets, _ = routed
    if experts is not None:
        return experts
    if (offsets[1:] < offsets[:-1]).any():
        raise MatmulError(f"offsets must not decrease, and these do: {offsets}")
    return (np.searchsorted(offsets, np.arange(tokens), "right") - 1).astype(np.int32)[:, None]


def _multiply_grouped(
    x: Any, q: QuantizedTensor, bias: Any, out: Any, routed: tuple[Any, Any, Any]
) -> None:
    ids, mix = ids_of(routed, len(x)), routed[2]
    wide = any(array is not None and array.dtype == np.float64 for array in (x, out, mix))
    sums = np.float64 if wide else np.float32
    rows = np.broadcast_to(x if x.ndim == 3 else x[:, None], (*ids.shape, q.shape[2]))
    y, known = np.zeros((*ids.shape, q.shape[1]), sums), (ids >= 0) & (ids < q.shape[0])
    for expert in np.unique(ids[known]).tolist():
        tokens, slots = np.nonzero(ids == expert)
        taken = rows[tokens, slots].astype(sums)
        for lines, strip in _decoded(q, expert):
            added = 0 if bias is None else bias[expert, lines].astype(sums)
            y[tokens, slots, lines] = taken @ strip.T + added
    if mix is not None:
        y = (y * np.where(known, mix.astype(sums), 0)[..., None]).sum(1)
    out[...] = y.reshape(out.shape)


def _decoded(q: QuantizedTensor, expert: int) -> Iterable[tuple[slice, Any]]:
    """One expert in strips of lines, or whole if its blocks run across them."""
    if q.axis == 2:
        return decode_strips(q, (expert,), _STRIP_VALUES)
    return [(slice(None), q[expert].dequantize() if q.axis == 1 else q.dequantize()[expert])]
