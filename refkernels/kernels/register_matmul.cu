// The floor: y = x @ w.T + bias in ordinary arithmetic, for any operands on any card. Each thread
// sums a small tile of y straight from global memory. It is plain, so that it can judge the others.

extern "C" __global__ void __launch_bounds__(256)
register_matmul(const char* x_values, const char* x_scales, const char* x_tensor_scale,
                const char* w_values, const char* w_scales, const char* w_tensor_scale,
                const char* bias, char* y, unsigned m) {
  const Reader<X> x = {x_values, x_scales, x_tensor_scale};
  const Reader<W> w = {w_values, w_scales, w_tensor_scale};
  const Work work;
  if (!work.before((m + TILE_ROWS - 1) / TILE_ROWS)) return;
  const Element first = work.item(TILE_ROWS, TILE_COLUMNS);

  Sum sums[TILE_ROWS][TILE_COLUMNS] = {};
#pragma unroll 1
  for (unsigned k = 0; k < K; ++k) {
    // Past an edge, a thread repeats the last row or line, and never writes the result.
    Sum lines[TILE_COLUMNS];
#pragma unroll
    for (unsigned j = 0; j < TILE_COLUMNS; ++j) lines[j] = w.read({first.matrix, min(first.j + j, N - 1), k});
#pragma unroll
    for (unsigned i = 0; i < TILE_ROWS; ++i) {
      const Sum row = x.read({first.matrix, min(first.i + i, m - 1), k});
#pragma unroll
      for (unsigned j = 0; j < TILE_COLUMNS; ++j) sums[i][j] += row * lines[j];
    }
  }

#pragma unroll
  for (unsigned i = 0; i < TILE_ROWS; ++i) {
#pragma unroll
    for (unsigned j = 0; j < TILE_COLUMNS; ++j) {
      const Element e = {first.matrix, first.i + i, first.j + j};
      if (e.i >= m || e.j >= N) continue;
      const Sum added = HAS_BIAS ? Sum(load_float<Bias::TYPE>(address_of<Bias>(bias, e))) : 0;
      write_output<Y::TYPE, HAS_BIAS, ACCUMULATE>(address_of<Y>(y, e), sums[i][j], added);
    }
  }
}
