"""The products that the GPU benchmark times, and their seeded operands."""

from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from layoutalg import Scheme
from refkernels.bench import random_weights
from refkernels.hardware import Hardware
from refkernels.planning.plan import roofline_seconds

BF16 = np.dtype(ml_dtypes.bfloat16)
_ROWS = (1, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096)


class Layer(NamedTuple):
    """Weights `[n, k]`, and each number of bfloat16 rows that they are multiplied by."""

    name: str
    n: int
    k: int
    rows: tuple[int, ...] = _ROWS
    scheme: str | None = "nvfp4"
    """None for bfloat16 weights."""
    tuned_rows: tuple[int, ...] = ()
    """Where `--tune` times every candidate."""

    @property
    def nbytes(self) -> int:
        if self.scheme is None:
            return 2 * self.n * self.k
        return self.n * self.k // 2 + self.n * self.k // Scheme.named(self.scheme).block_size

    def flops(self, m: int) -> int:
        return 2 * m * self.n * self.k

    def roofline(self, m: int, card: Hardware) -> float:
        """The seconds that memory or the tensor cores need, whichever is more."""
        return roofline_seconds(self.nbytes + 2 * m * (self.n + self.k), self.flops(m), card)


QUICK = (
    Layer("8192 x 8192", 8192, 8192, tuned_rows=(8, 16, 32, 64, 128, 1024, 4096)),
    Layer("16384 x 16384", 16384, 16384),
    Layer("4096 x 4096 in bfloat16", 4096, 4096, rows=(4096,), scheme=None),
)
MODELS = (
    Layer("Llama 3 8B qkv", 6144, 4096),
    Layer("Llama 3 8B out", 4096, 4096),
    Layer("Llama 3 8B gate and up", 28672, 4096),
    Layer("Llama 3 8B down", 4096, 14336),
    Layer("Llama 3 70B qkv", 10240, 8192),
    Layer("Llama 3 70B gate and up", 57344, 8192),
    Layer("Llama 3 70B down", 8192, 28672),
)
"""The 70B's output layer is the first square."""


def normal(*shape: int, seed: int = 1) -> Any:
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(BF16)


class Operands:
    """A layer's data on the host. A product of m rows takes the first m of `x`."""

    def __init__(self, layer: Layer) -> None:
        self.layer, self.x = layer, normal(max(layer.rows + layer.tuned_rows), layer.k)
        n, k, scheme = layer.n, layer.k, layer.scheme
        self.w: Any = random_weights(n, k, scheme) if scheme else normal(n, k, seed=2)

    @cached_property
    def decoded(self) -> Any:
        return self.w.dequantize() if self.layer.scheme else self.w.astype(np.float32)

    def expected(self, rows: Any) -> Any:
        """These rows of the product, in float32."""
        return self.x[rows].astype(np.float32) @ self.decoded.T


operands = lru_cache(maxsize=1)(Operands)
