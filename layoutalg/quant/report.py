"""Measuring the error of a quantized tensor."""

from dataclasses import dataclass
from math import inf, sqrt

import numpy as np
from numpy.typing import ArrayLike

from layoutalg.display import draw_value
from layoutalg.errors import QuantizationError
from layoutalg.quant.blocks import block_boxes, in_values
from layoutalg.quant.codecs import LARGEST, VALUES
from layoutalg.quant.placement import to_numpy
from layoutalg.quant.tensor import QuantizedTensor

_ROUNDING = 1 + 2.0**-20
"""A block's peak over its float32 scale can pass the largest code by rounding alone."""


@dataclass(frozen=True, repr=False)
class ErrorReport:
    """The error of a quantized tensor. Each share is a fraction of all its values."""

    relative_error: float
    """The norm of the error over that of the original."""
    clipped: float
    """The share beyond the largest magnitude that their block can hold."""
    zeroed: float
    """The share that were not zero, and decode to zero."""
    code_counts: tuple[int, ...]
    """The number of values that have each code."""
    code_values: tuple[float, ...]
    """The number that each code stands for."""

    def _repr_svg_(self) -> str:
        return draw_value("losses", "report", self)

    def __repr__(self) -> str:
        shares = f"{self.clipped:.2%} clipped, {self.zeroed:.2%} zeroed"
        used = f"{np.count_nonzero(self.code_counts)} of {len(self.code_counts)} codes used"
        return f"relative error {self.relative_error:.4f}; {shares}; {used}"


def error_report(w: ArrayLike, q: QuantizedTensor) -> ErrorReport:
    """Compare `q` with the floats that it was made from, in a few MB of scratch.

    >>> from layoutalg import quantize
    >>> w = np.linspace(-1, 1, 64).reshape(2, 32)
    >>> error_report(w, quantize(w))
    relative error 0.1067; 0.00% clipped, 3.12% zeroed; 16 of 16 codes used
    """
    if not isinstance(q, QuantizedTensor):
        raise QuantizationError(f"q must be a QuantizedTensor, not a {type(q).__name__}")
    stored, original = q._blocks(), to_numpy(w, "w")
    if original.shape != q.shape:
        raise QuantizationError(f"w has shape {original.shape}, and q has shape {q.shape}")
    scheme, lines = stored.scheme, np.moveaxis(original, q.axis, -1)
    counts = np.zeros(2**scheme.bits, np.int64)
    error = norm = 0.0
    clipped = zeroed = 0
    for box in block_boxes(lines.shape, scheme):
        exact = lines[in_values(box, scheme)].astype(np.float64)
        codes = np.empty(exact.shape, np.uint8)
        stored.codes(box, codes)
        by_block = stored.steps(stored.read(box)[1], q._factor(box), q.divides)
        steps = by_block.repeat(scheme.block_size, axis=-1)[..., : exact.shape[-1]]
        decoded = VALUES[scheme.value].take(codes) * steps
        counts += np.bincount(codes.reshape(-1), minlength=counts.size)
        error += np.square(decoded - exact).sum()
        norm += np.square(exact).sum()
        clipped += int((np.abs(exact) / (LARGEST[scheme.value] * _ROUNDING) > steps).sum())
        zeroed += int(((decoded == 0) & (exact != 0)).sum())
    size = max(lines.size, 1)
    return ErrorReport(
        sqrt(error / norm) if norm else inf if error else 0.0,
        clipped / size,
        zeroed / size,
        tuple(counts.tolist()),
        tuple(VALUES[scheme.value].tolist()),
    )
