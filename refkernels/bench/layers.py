"""The products that the GPU benchmark times, and their seeded operands."""

from functools import cache
from math import prod
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from layoutalg import Scheme
from layoutalg.caching import cached_property
from refkernels import api
from refkernels.bench import random_weights
from refkernels.hardware import Hardware
from refkernels.planning.plan import Plan, roofline_seconds
from refkernels.problem.product import placeholder

BF16 = np.dtype(ml_dtypes.bfloat16)
_ROWS = (1, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096)
_TOKENS = (1, 8, 64, 256, 1024, 4096)
_GPT_OSS = {"scheme": "mxfp4", "has_bias": True}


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
    experts: int = 0
    """With any, the product is grouped: its m rows are tokens, each sent to `top_k` experts."""
    top_k: int = 1
    has_bias: bool = False
    x_by_slot: bool = False
    """Whether a token has a row of x for each of its experts, as in a down projection."""

    @property
    def stack(self) -> tuple[int, ...]:
        return (self.experts,) if self.experts else ()

    @property
    def nbytes(self) -> int:
        """The bytes of the weights that one row needs."""
        values = self.top_k * self.n * self.k
        if self.scheme is None:
            return 2 * values
        return values // 2 + values // Scheme.named(self.scheme).block_size

    def x_shape(self, m: int) -> tuple[int, ...]:
        return (m, self.top_k, self.k) if self.x_by_slot else (m, self.k)

    def y_shape(self, m: int) -> tuple[int, ...]:
        return (m, self.top_k, self.n) if self.experts else (m, self.n)

    def ids(self, m: int) -> Any:
        """Each token's experts: distinct, and all equally likely. More tokens only add rows."""
        order = np.random.default_rng(3).random((m, self.experts)).argsort(1)
        return order[:, : self.top_k].astype(np.int32)

    def plan(self, m: int, strategy: str | None = None, device: str = "cuda") -> Plan:
        shape, tile = (*self.stack, self.n, self.k), (128, 8) if self.scheme else None
        return api.plan(
            placeholder(self.x_shape(m), BF16),
            placeholder(shape, self.scheme or BF16, tile=tile).T,
            bias=placeholder(shape[:-1], BF16) if self.has_bias else None,
            experts=placeholder((m, self.top_k), "int32") if self.experts else None,
            strategy=strategy,
            device=device,
        )

    def flops(self, m: int) -> int:
        return 2 * m * self.top_k * self.n * self.k

    def roofline(self, m: int, card: Hardware) -> float:
        """The seconds that memory or the tensor cores need, whichever is more."""
        busy = np.unique(self.ids(m)).size if self.experts else 1
        floats = prod(self.x_shape(m)) + prod(self.y_shape(m))
        return roofline_seconds(self.nbytes * busy / self.top_k + 2 * floats, self.flops(m), card)


def _experts(
    model: str, experts: int, top_k: int, k: int, hidden: int, **kind: Any
) -> tuple[Layer, ...]:
    common = {"rows": _TOKENS, "experts": experts, "top_k": top_k, **kind}
    return (
        Layer(f"{model} gate and up", 2 * hidden, k, **common),
        Layer(f"{model} down", k, hidden, x_by_slot=True, **common),
    )


QUICK = (
    Layer("8192 x 8192", 8192, 8192, tuned_rows=(8, 16, 32, 64, 128, 1024, 4096)),
    Layer("16384 x 16384", 16384, 16384),
    Layer("4096 x 4096 in bfloat16", 4096, 4096, rows=(4096,), scheme=None, tuned_rows=(4096,)),
    *_experts("Qwen3-30B-A3B", 128, 8, 2048, 768, tuned_rows=(8, 1024)),
    *_experts("gpt-oss-20b", 32, 4, 2880, 2880, **_GPT_OSS),
)
MODELS = (
    Layer("Llama 3 8B qkv", 6144, 4096),
    Layer("Llama 3 8B out", 4096, 4096),
    Layer("Llama 3 8B gate and up", 28672, 4096),
    Layer("Llama 3 8B down", 4096, 14336),
    Layer("Llama 3 70B qkv", 10240, 8192),
    Layer("Llama 3 70B gate and up", 57344, 8192),
    Layer("Llama 3 70B down", 8192, 28672),
    *_experts("gpt-oss-120b", 128, 4, 2880, 2880, **_GPT_OSS),
)
"""The 70B's output layer is the first square."""


def normal(*shape: int, seed: int = 1) -> Any:
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(BF16)


class Operands:
    """A layer's data on the host. A product of m rows takes the first m of `x` and `ids`."""

    def __init__(self, layer: Layer) -> None:
        n, k, scheme, most = layer.n, layer.k, layer.scheme, max(layer.rows)
        self.layer, self.x, self.ids = layer, normal(*layer.x_shape(most)), layer.ids(most)
        self.w: Any = (
            random_weights(n, k, scheme, stack=layer.stack) if scheme else normal(n, k, seed=2)
        )
        self.bias = normal(*layer.stack, n, seed=4) if layer.has_bias else None
        self._expert = cache(lambda e: self.w[e].dequantize())

    @cached_property
    def decoded(self) -> Any:
        return self.w.dequantize() if self.layer.scheme else self.w.astype(np.float32)

    def expected(self, rows: Any) -> Any:
        """These rows of the product, in float32."""
        x = self.x[rows].astype(np.float32)
        if not self.layer.experts:
            return x @ self.decoded.T
        ids, y = self.ids[rows], np.empty(self.layer.y_shape(len(x)), np.float32)
        x = np.broadcast_to(x.reshape(len(x), -1, self.layer.k), (*ids.shape, self.layer.k))
        for e in np.unique(ids).tolist():
            y[ids == e] = x[ids == e] @ self._expert(e).T
        return y if self.bias is None else y + self.bias[ids].astype(np.float32)
