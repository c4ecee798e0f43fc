"""The Hessian of a layer's output error, checked and factorized for GPTQ."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from layoutalg.errors import QuantizationError
from layoutalg.quant.codecs import Floats, first_where
from layoutalg.quant.placement import DeviceError, is_on_gpu, to_numpy

_OF_THE_MEAN = 0.2  # of the damping, which also reaches dead inputs
_LEAST_DAMPING = 1e-6
_ASYMMETRY = 0.02  # more than rounding to bfloat16 leaves


class Factors(NamedTuple):
    """The moves that rounding one input's weights causes. Inputs are numbered as in `order`."""

    order: NDArray[np.intp]
    """The inputs, padded to whole blocks, as they are rounded. A block's stay together."""
    between: Floats
    """`[k, k]`: how far a weight moves for each unit of error in an earlier block."""
    within: Floats
    """`[blocks, size, size]`: the same for its own block's residues, and 1 for itself."""
    costs: Floats
    """`[blocks, size]`: the weight of a squared residue in the error. A block's largest is 1."""


class Hessian:
    """`x.T @ x` over a layer's sample inputs `x`, at any scale, ready for `quantize`.

    `quantize` also takes the matrix itself. Wrap it when several weights read the same input, as
    q, k and v do, so that it is factorized once. `damping` keeps GPTQ from trusting the sample too
    far: each diagonal entry grows by that share of itself, and by a fifth of that share of the
    diagonal's mean. So a singular matrix, or an input that is always zero, needs no special care.

    >>> from layoutalg import quantize
    >>> x = np.random.default_rng(0).standard_normal((100, 32))
    >>> shared = Hessian(x.T @ x)
    >>> [quantize(w, method="gptq", hessian=shared).shape for w in (x[:8], x[8:12])]
    [(8, 32), (4, 32)]
    """

    def __init__(self, matrix: ArrayLike, *, damping: float = 0.05) -> None:
        if not (
            isinstance(damping, int | float | np.floating) and _LEAST_DAMPING <= damping < np.inf
        ):
            raise QuantizationError(
                f"damping must be a finite number of at least {_LEAST_DAMPING}, not {damping!r}"
            )
        self._matrix, self._damping = _normalize_matrix(matrix), float(damping)
        self._factors: dict[int, Factors] = {}

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the matrix: `(k, k)`, for a layer of k inputs."""
        return self._matrix.shape

    def __repr__(self) -> str:
        return f"<Hessian shape={self.shape} damping={self._damping}>"

    def _factorize(self, size: int) -> Factors:
        if size not in self._factors:
            self._factors[size] = _compute_factors(self._matrix, size, self._damping)
        return self._factors[size]


def _normalize_matrix(matrix: ArrayLike) -> Floats:
    """Check a Hessian, and return a copy whose largest entry is 1."""
    if is_on_gpu(matrix):
        raise DeviceError("GPTQ runs on the host, and the Hessian is on the GPU; pass its .get()")
    given = to_numpy(matrix, "the Hessian")
    if given.ndim != 2 or given.shape[0] != given.shape[1]:
        raise QuantizationError(f"a Hessian is x.T @ x, of shape (k, k), not {given.shape}")
    if not np.can_cast(given.dtype, np.float64):
        raise QuantizationError(f"a Hessian holds real numbers, not {given.dtype}")
    h = given.astype(np.float64)
    if not np.isfinite(h).all():
        at = first_where(~np.isfinite(h))
        raise QuantizationError(
            f"the Hessian has {h[at]} at {at}, and must be finite; add up x.T @ x in float32"
        )
    if (h.diagonal() < 0).any():
        at = first_where(h.diagonal() < 0) * 2
        raise QuantizationError(f"the Hessian has {h[at]} at {at}; x.T @ x is never negative there")
    h /= max(h.max(initial=0), -h.min(initial=0)) or 1
    scaled = h.astype(np.float32)
    root = np.sqrt(scaled.diagonal() + np.float32(1e-6))
    if (uneven := np.abs(scaled - scaled.T) > np.outer(_ASYMMETRY * root, root)).any():
        i, j = first_where(uneven)
        raise QuantizationError(
            f"the Hessian has {given[i, j]} at {i, j} and {given[j, i]} at {j, i}; "
            "x.T @ x is symmetric"
        )
    return scaled


def _compute_factors(matrix: Floats, size: int, damping: float) -> Factors:
    """Write H as U U', with U upper triangular: the error is a sum of squares, one an input.

    Input j's square involves only the errors of inputs up to j. Rounding in that order can
    therefore bring each one near zero, and no inverse of H is needed.
    """
    padding = -len(matrix) % size
    matrix = np.pad(matrix, (0, padding)) if padding else matrix
    # The inputs that matter most go first, while the most others are left to make up for them.
    by_block = matrix.diagonal().reshape(-1, size)
    blocks = np.argsort(-by_block.max(axis=1), kind="stable")
    order = (blocks[:, None] * size + np.argsort(-by_block[blocks], kind="stable")).reshape(-1)
    backwards = order[::-1]
    lower = _factorize_damped(matrix[backwards][:, backwards].astype(np.float64), damping)
    pivots = lower.diagonal().copy()
    lower /= pivots
    between = np.ascontiguousarray(lower[::-1, ::-1].T, np.float32)
    each = np.arange(len(blocks))
    inverses = np.linalg.inv(between.reshape(len(each), size, len(each), size)[each, :, each])
    for rows, inverse in zip(between.reshape(len(each), size, -1), inverses, strict=True):
        rows[...] = inverse @ rows
    costs = pivots[::-1].reshape(-1, size) ** 2
    costs /= costs.max(axis=1, keepdims=True)
    within = np.eye(size, dtype=np.float32) - np.tril(inverses, -1)
    return Factors(order, between, within, costs.astype(np.float32))


def _factorize_damped(h: NDArray[np.float64], damping: float) -> NDArray[Any]:
    """Factorize `h`, raising the damping if rounding has left it a little indefinite."""
    diagonal = h.diagonal().copy()
    added = diagonal + _OF_THE_MEAN * (diagonal.mean() or 1)
    while True:
        np.fill_diagonal(h, diagonal + damping * added)
        try:
            return np.linalg.cholesky(h)
        except np.linalg.LinAlgError:
            damping *= 4
            if damping > 1:
                raise QuantizationError(
                    "the Hessian is far from positive semidefinite, so it is not x.T @ x"
                ) from None
