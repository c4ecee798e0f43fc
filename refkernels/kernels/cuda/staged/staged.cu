// y[m, n] = x[m, k] @ w[n, k].T under any semiring, through a ring of stages in shared memory.
//
// A block owns ROWS x COLUMNS of y and takes DEPTH k at each step. All that varies is data: the
// structs X, W and Output and the names in capitals are generated from a blueprint by layouts.py,
// `Loader` is in loaders.cuh, `write_sums` in output.cuh, and `multiply_stage` and `gather` are the
// leaf's.

constexpr unsigned STEPS = (K + DEPTH - 1) / DEPTH;

// Ordinary accesses to a stage are not ordered with those of TMA and wgmma unless this parts them.
__device__ void fence_stages() {
  if constexpr (ASYNC_PROXY) publish_to_async_proxy();
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
staged(X_VALUES x_values, const char* x_scales, const char* x_tensor_scale,
       W_VALUES w_values, const char* w_scales, const char* w_tensor_scale,
       const char* bias, char* y, unsigned m) {
  const Element corner = Work{blockIdx.x}.item(ROWS, COLUMNS);
  Loaders<X> x(source_in(x_values), x_scales, x_tensor_scale, corner.matrix, corner.i, m);
  Loaders<W> w(source_in(w_values), w_scales, w_tensor_scale, corner.matrix, corner.j, N);
  const auto start_loading = [&](unsigned step) {
    if (step >= STEPS) return;
    x.start(step), w.start(step);
    if constexpr (THREADS_COPY) arrive_after_copies(mbarrier_of(step));
  };
  const auto finish_loading = [&](unsigned step) {
    if (step < STEPS) x.finish(step), w.finish(step);
  };

  if constexpr (ARRIVALS > 0) {
    if (threadIdx.x < STAGES) init_mbarrier(mbarrier_of(threadIdx.x), ARRIVALS), publish_mbarriers();
    __syncthreads();
  }
  Sums sums;
  reset(sums);

  // With several stages, later steps load while this one multiplies. With one, they take turns.
  constexpr unsigned AHEAD = STAGES - 1;
#pragma unroll 1
  for (unsigned step = 0; step != AHEAD; ++step) start_loading(step), finish_loading(step);
#pragma unroll 1
  for (unsigned step = 0; step < STEPS; ++step) {
    if (!AHEAD) start_loading(step), finish_loading(step);
    if constexpr (ARRIVALS > 0) wait_for_phase(mbarrier_of(step), step / STAGES % 2);
    fence_stages();
    if (AHEAD || THREADS_STORE) __syncthreads();  // the stores are in, and the last step's stage is free
    if (AHEAD) start_loading(step + AHEAD);
    multiply_stage(step, sums);
    if (AHEAD) finish_loading(step + AHEAD); else fence_stages(), __syncthreads();
  }

#pragma unroll
  for (auto& row : sums) {
#pragma unroll
    for (auto& fragment : row) gather(fragment);
  }
  if (writes_sums()) write_sums(sums, corner, x_tensor_scale, w_tensor_scale, bias, y, m);
}
