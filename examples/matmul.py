"""y = x @ w.T, for a weight in any scheme and any stored layout. Four warps share a tile."""

import numpy as np

import layoutalg as la
import refkernels as rk

SOURCE = r"""
extern "C" __global__ void matmul(XTensor x, WTensor w, YTensor y) {
  const auto [m, n] = y.my_tile();
  Sums sums(n, m);
  for (K k : K()) sums.mma(w(n, k), x(m, k));
  y(m, n) = sums;
}"""
kernel = rk.TileKernel(
    SOURCE,
    "matmul",
    tile={"M": 16, "N": 64, "K": 64},
    warps={"N": 4},
    operands={"x": "M K", "w": "N K", "y": "M N"},
    out="y",
)

if __name__ == "__main__":
    random = np.random.default_rng(0)
    x = random.standard_normal((21, 144)).astype(np.float16)
    w = la.quantize(random.standard_normal((70, 144))).to_tile_order()
    y = np.empty((21, 70), np.float32)
    kernel(x, w, y)
    print(kernel)
    print("largest error:", abs(y - x @ w.dequantize().T).max())
