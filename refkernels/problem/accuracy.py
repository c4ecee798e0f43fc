"""How close a product must be to its float64 reference."""

from typing import Any

import numpy as np


def relative_error(result: Any, reference: Any) -> float:
    """The Frobenius norm of the difference, over that of the reference unless it is zero."""
    difference = np.asarray(result, np.float64) - np.asarray(reference, np.float64)
    return float(
        np.linalg.norm(difference) / (np.linalg.norm(np.asarray(reference, np.float64)) or 1)
    )


def tolerance(k: int, device: str) -> float:
    """For float32 output. Tensor cores truncate their sums, which costs about 1.2e-9 for each k."""
    return 1e-5 + (2.4e-9 * k if device == "cuda" else 0)
