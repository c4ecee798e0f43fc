"""Causal attention over NVFP4 keys and values, with a running softmax. Heads are batch axes.

Query i sees the keys up to i, as under PyTorch's `is_causal`.
"""

import numpy as np

import layoutalg as la
import refkernels as rk

SOURCE = r"""
extern "C" __global__ void attend(QTensor q, KeysTensor keys, ValuesTensor values, YTensor y,
                                  float scale) {
  const auto [m, e] = y.my_tile();
  Sums o(m, e);
  Rows top(m, -INFINITY), total(m, 0);
  for (S s : S().before(m.stop())) {
    Sums p(m, s);
    for (D d : D()) p.mma(q(m, d), keys(s, d));
    p = where(coordinates(s) <= coordinates(m), p * scale, -INFINITY);
    const Rows new_top = max(top, p.row_max()), keep = exp(top - new_top);
    p = exp(p - new_top);
    top = new_top;
    total = total * keep + p.row_sum();
    o *= keep;
    o.mma(p, values(s, e));
  }
  y(m, e) = o / total;
}"""
kernel = rk.TileKernel(
    SOURCE,
    "attend",
    tile={"M": 32, "S": 16, "D": 64, "E": 64},
    warps={"M": 2},
    operands={"q": "M D", "keys": "S D", "values": "S E", "y": "M E"},
    out="y",
)


def reference(q, keys, values, scale):
    scores = q.astype(np.float64) @ keys.dequantize().mT * scale
    scores = np.where(np.tri(*scores.shape[-2:], dtype=bool), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ values.dequantize()


if __name__ == "__main__":
    random = np.random.default_rng(0)
    q = random.standard_normal((2, 37, 64)).astype(np.float16)
    keys, values = (la.quantize(random.standard_normal((2, 37, 64))) for _ in "kv")
    y = np.empty((2, 37, 64), np.float32)
    kernel(q, keys, values, y, 64**-0.5)
    print(kernel)
    print("largest error:", abs(y - reference(q, keys, values, 64**-0.5)).max())
