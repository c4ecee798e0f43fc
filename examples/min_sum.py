"""y[i, j] = min over k of a[i, k] + b[j, k], which is one step of a search for shortest paths."""

import numpy as np

import refkernels as rk

SOURCE = r"""
extern "C" __global__ void min_sum(ATensor a, BTensor b, YTensor y) {
  const auto [i, j] = y.my_tile();
  Sums shortest(i, j, MinSum());
  for (K k : K()) shortest.mma(a(i, k), b(j, k));
  y(i, j) = shortest;
}"""
kernel = rk.TileKernel(
    SOURCE,
    "min_sum",
    tile={"I": 16, "J": 16, "K": 16},
    leaf="register",
    operands={"a": "I K", "b": "J K", "y": "I J"},
    out="y",
)

if __name__ == "__main__":
    lengths = np.random.default_rng(0).uniform(1, 9, (37, 37)).astype(np.float32)
    y = np.empty_like(lengths)
    kernel(lengths, lengths.T, y)
    print(kernel)
    print("largest error:", abs(y - (lengths[:, :, None] + lengths).min(1)).max())
