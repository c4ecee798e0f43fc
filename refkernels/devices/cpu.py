"""NumPy on the host. Quantized weights are decoded a strip of lines at a time, never whole."""

from typing import Any

import numpy as np

from layoutalg import QuantizedTensor
from layoutalg.quant.tensor import strips
from refkernels.devices.base import Device
from refkernels.planning.plan import Plan
from refkernels.semirings import SEMIRINGS

_STRIP_VALUES = 2**19


class Cpu(Device):
    name = "cpu"

    def multiply(self, plan: Plan, a: Any, b: Any, bias: Any, out: Any) -> None:
        arrays = [x for x in (a, b, out) if isinstance(x, np.ndarray)]
        sums = np.float64 if any(x.dtype == np.float64 for x in arrays) else np.float32

        product = plan._product
        ring, streamed = SEMIRINGS[product.semiring], product.streamed

        def dense(x: Any) -> Any:
            return (x.dequantize() if isinstance(x, QuantizedTensor) else x).astype(
                sums, copy=False
            )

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
            batch = [
                slice(None) if extent == 1 else i for i, extent in zip(matrix, stack, strict=True)
            ]
            rows = (..., *batch, slice(None))
            for lines, strip in strips(w, matrix, _STRIP_VALUES):
                write(out[(*rows, lines)], ring.product(x[(*rows, slice(None))], strip.T), lines)
