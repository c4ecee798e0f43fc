// y[m, n] = x[m, k] @ w[n, k].T under any semiring, through a ring of stages in shared memory.
//
// A block owns one tile of y, and takes one tile of K at each step. The axes, the tensors and the
// names in capitals are generated from a blueprint by layouts.py, and the rest is the tile header.

extern "C" __global__ void __launch_bounds__(THREADS, 1)
staged(unsigned rows, X_VALUES x_values, const char* x_scales, const char* x_tensor_scale,
       W_VALUES w_values, const char* w_scales, const char* w_tensor_scale, const char* bias_values, char* y_values) {
  const Element tile = Work{blockIdx.x}.item();
  const Point matrix = {{tile.matrix}};
  const M m(tile.i);
  const N n(tile.j);
  const XTensor x(source_in(x_values), x_scales, x_tensor_scale, matrix);
  const WTensor w(source_in(w_values), w_scales, w_tensor_scale, matrix);

  const auto x_stage = [&](K k) { return Stage(x(m, k), k.number); };
  const auto w_stage = [&](K k) { return Stage(w(n, k), k.number); };
  const auto mbarrier = [&](K k) { return x_stage(k).mbarrier(); };  // it serves both operands
  Loader<XTensor::Matrix> x_loader;
  Loader<WTensor::Matrix> w_loader;
  const auto start_loading = [&](K k) {
    if (!k.exists()) return;
    x_loader.start(x_stage(k), x(m, k)), w_loader.start(w_stage(k), w(n, k));
    if constexpr (THREADS_COPY) arrive_after_copies(mbarrier(k));
  };
  const auto finish_loading = [&](K k) {
    if (k.exists()) x_loader.finish(x_stage(k), x(m, k)), w_loader.finish(w_stage(k), w(n, k));
  };

  if constexpr (ARRIVALS > 0) {
    if (threadIdx.x < STAGES) init_mbarrier(mbarrier(K(threadIdx.x)), ARRIVALS), publish_mbarriers();
    __syncthreads();
  }
  Sums sums(m, n, Semiring());

  // With several stages, later steps load while this one multiplies. With one, they take turns.
  constexpr unsigned AHEAD = STAGES - 1;
#pragma unroll 1
  for (K k; k.number != AHEAD; ++k) start_loading(k), finish_loading(k);
#pragma unroll 1
  for (K k : K()) {
    if (!AHEAD) start_loading(k), finish_loading(k);
    if constexpr (ARRIVALS > 0) wait_for_phase(mbarrier(k), k.number / STAGES % 2);
    fence_shared();
    if (AHEAD || THREADS_STORE) __syncthreads();  // the stores are in, and the last step's stage is free
    if (AHEAD) start_loading(k + AHEAD);
    sums.mma(x_stage(k), w_stage(k));
    sums.finish_products();
    if (AHEAD) finish_loading(k + AHEAD); else sync_shared();
  }

  sums.scale_by(x(m, K()), w(n, K()));
  if constexpr (HAS_BIAS) sums += BiasTensor(bias_values, nullptr, nullptr, matrix)(m, n);
  const YTensor y(y_values, nullptr, nullptr, matrix);
  if constexpr (ACCUMULATE) y(m, n).accumulate(sums); else y(m, n) = sums;
}
