"""y = x @ w.T by Hopper's wgmma, through three stages of shared memory.

While the tensor cores multiply one stage, TMA copies x into the next, and threads decode w there.
"""

import numpy as np

import layoutalg as la
import refkernels as rk

SOURCE = r"""
extern "C" __global__ void pipelined(XTensor x, WTensor w, YTensor y) {
  const auto [m, n] = y.my_tile();
  Shared xs(x);
  Shared ws(w);
  Sums sums(m, n);
  copy(xs(m, K(0)), x(m, K(0)));
  copy(ws(n, K(0)), w(n, K(0)));
  for (K k : K()) {
    xs(m, k).wait();
    sync_shared();  // this stage is full, and every warp has left the one that is filled next
    copy(xs(m, k + 1), x(m, k + 1));
    sums.mma(xs(m, k), ws(n, k));
    const auto product = sums.commit();
    copy(ws(n, k + 1), w(n, k + 1));
    product.wait_for_earlier();
  }
  sums.commit().wait();
  y(m, n) = sums;
}"""
kernel = rk.TileKernel(
    SOURCE,
    "pipelined",
    tile={"M": 128, "N": 64, "K": 64},
    warps={"M": 8},
    leaf="wgmma",
    shared={"x": "tma", "w": "decode"},
    stages=3,
    operands={"x": "M K", "w": "N K", "y": "M N"},
    out="y",
)

if __name__ == "__main__":
    random = np.random.default_rng(0)
    x = random.standard_normal((130, 272)).astype(np.float16)
    w = la.quantize(random.standard_normal((70, 272))).to_tile_order()
    y = np.empty((130, 70), np.float32)
    kernel(x, w, y)
    print(kernel)
    print("largest error:", abs(y - x @ w.dequantize().T).max())
