"""The semirings, which redefine a product's sums, and their NumPy implementation."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from layoutalg.strided.boxes import boxes

SUM_PRODUCT = "sum-product"
_PAIRS = 2**18
"""The pairs of values that NumPy adds at once."""


class Semiring(NamedTuple):
    fold: np.ufunc
    identity: float

    def product(self, a: NDArray[Any], b: NDArray[Any]) -> NDArray[Any]:
        """`a @ b`, for two arrays of one type."""
        if self.fold is np.add:
            return np.asarray(a @ b)
        left, right = a if a.ndim > 1 else a[None], b.mT if b.ndim > 1 else b[None]
        pairs = np.broadcast_arrays(left[..., None, :], right[..., None, :, :])
        total = np.full(pairs[0].shape[:-1], self.identity, a.dtype)
        with np.errstate(invalid="ignore", over="ignore"):
            for box in boxes(total.shape, max(_PAIRS // max(a.shape[-1], 1), 1)):
                total[box] = self.fold.reduce(
                    pairs[0][box] + pairs[1][box], -1, initial=self.identity
                )
        return total[..., slice(None) if a.ndim > 1 else 0, slice(None) if b.ndim > 1 else 0]


SEMIRINGS = {
    SUM_PRODUCT: Semiring(np.add, 0.0),
    "min-sum": Semiring(np.minimum, np.inf),
    "max-sum": Semiring(np.maximum, -np.inf),
}
