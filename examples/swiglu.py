"""The gate and up projections of a transformer's MLP with their SiLU, in one pass over x."""

import numpy as np

import layoutalg as la
import refkernels as rk

SOURCE = r"""
extern "C" __global__ void swiglu(XTensor x, GateTensor gate, UpTensor up, YTensor y) {
  const auto [m, n] = y.my_tile();
  Sums g(n, m), u(n, m);
  for (K k : K()) {
    g.mma(gate(n, k), x(m, k));
    u.mma(up(n, k), x(m, k));
  }
  y(m, n) = g / (1 + exp(-g)) * u;
}"""
kernel = rk.TileKernel(
    SOURCE,
    "swiglu",
    tile={"M": 8, "N": 16, "K": 128},
    operands={"x": "M K", "gate": "N K", "up": "N K", "y": "M N"},
    out="y",
)

if __name__ == "__main__":
    random = np.random.default_rng(0)
    x = random.standard_normal((5, 256)).astype(np.float16)
    gate, up = (la.quantize(random.standard_normal((70, 256)) / 16).to_tile_order() for _ in "gu")
    y = np.empty((5, 70), np.float32)
    kernel(x, gate, up, y)
    g, u = x @ gate.dequantize().T, x @ up.dequantize().T
    print(kernel)
    print("largest error:", abs(y - g / (1 + np.exp(-g)) * u).max())
