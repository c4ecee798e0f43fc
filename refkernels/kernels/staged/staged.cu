// y[m, n] = x[m, k] @ w[n, k].T under any semiring, through a ring of stages in shared memory.
//
// A block owns ROWS x COLUMNS of y and takes DEPTH k at each step. All that varies is data: the
// structs X, W and Output and the names in capitals are generated from a blueprint by layouts.py,
// `Loader` is in loaders.cuh, and `load_fragment`, `multiply` and `gather` are the leaf's.

constexpr unsigned STEPS = (K + DEPTH - 1) / DEPTH;
using Sums = Sum[M_STEPS][N_STEPS][Output::VALUES];

// Adds one stage to the sums.
__device__ void multiply_stage(unsigned step, Sums& sums) {
  const unsigned stage = stage_of(step);
#pragma unroll(TENSOR_CORES ? K_STEPS : 1)
  for (unsigned k = 0; k < K_STEPS; ++k) {
    Fragment a[M_STEPS];
#pragma unroll
    for (unsigned i = 0; i < M_STEPS; ++i) a[i] = load_fragment<X>(stage, i, k);
    const unsigned first_k = step * DEPTH + X::k_read(threadIdx.x, 0, k, 0);
#pragma unroll
    for (unsigned j = 0; j < N_STEPS; ++j) {
      const Fragment b = load_fragment<W>(stage, j, k);
#pragma unroll
      for (unsigned i = 0; i < M_STEPS; ++i) multiply(sums[i][j], a[i], b, first_k);
    }
  }
}

// Calls `visit` with each run of this thread's sums that lies side by side in y, and its place.
template <typename Visit>
__device__ void for_each_run(Sums& sums, Element corner, Visit visit) {
#pragma unroll
  for (unsigned i = 0; i < M_STEPS; ++i) {
#pragma unroll
    for (unsigned j = 0; j < N_STEPS; ++j) {
#pragma unroll
      for (unsigned piece = 0; piece < Output::VALUES / Output::WIDTH; ++piece) {
        visit(sums[i][j] + piece * Output::WIDTH,
              Element{corner.matrix, corner.i + Output::row(threadIdx.x, i, j, piece),
                      corner.j + Output::column(threadIdx.x, i, j, piece)});
      }
    }
  }
}

// Nothing is narrowed until this one rounding.
__device__ void write_run(const Sum* sums, Element e, const char* bias, char* y) {
  using Values = Run<Output::WIDTH * bytes_of(Y::TYPE)>;
  Values& target = at<Values>(address_of<Y>(y, e));
  const Values before = ACCUMULATE ? target : Values{};
  Values after = {};
#pragma unroll
  for (unsigned v = 0; v < Output::WIDTH; ++v) {
    Sum sum = sums[v];
    if (HAS_BIAS) sum += load_float<Bias::TYPE>(address_of<Bias>(bias, {e.matrix, e.i, e.j + v}));
    if (ACCUMULATE) sum = Ring::fold(sum, get_float<Y::TYPE>(before, v));
    put_float<Y::TYPE>(after, v, sum);
  }
  target = after;
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
staged(const char* x_values, const char* x_scales, const char* x_tensor_scale,
       const char* w_values, const char* w_scales, const char* w_tensor_scale,
       const char* bias, char* y, unsigned m) {
  const Element corner = Work{blockIdx.x}.item(ROWS, COLUMNS);
  Loaders<X> x({x_values, x_scales, x_tensor_scale}, corner.matrix, corner.i, m);
  Loaders<W> w({w_values, w_scales, w_tensor_scale}, corner.matrix, corner.j, N);
  const auto start_loading = [&](unsigned step) {
    if (step < STEPS) x.start(step), w.start(step);
    if constexpr (IS_ASYNC) commit_copies();
  };
  const auto finish_loading = [&](unsigned step) {
    if (step < STEPS) x.finish(step), w.finish(step);
  };

  Sums sums;
  for_each_run(sums, corner, [](Sum* run, Element) {
    for (unsigned v = 0; v < Output::WIDTH; ++v) run[v] = Ring::identity();
  });

  // With several stages, later steps load while this one multiplies. With one, they take turns.
  constexpr unsigned AHEAD = STAGES - 1;
#pragma unroll 1
  for (unsigned step = 0; step != AHEAD; ++step) start_loading(step), finish_loading(step);
#pragma unroll 1
  for (unsigned step = 0; step < STEPS; ++step) {
    if (!AHEAD) start_loading(step), finish_loading(step);
    if constexpr (IS_ASYNC) wait_for_copies<AHEAD ? AHEAD - 1 : 0>();
    __syncthreads();  // this step's stage is full, and the last step's is free
    if (AHEAD) start_loading(step + AHEAD);
    multiply_stage(step, sums);
    if (AHEAD) finish_loading(step + AHEAD); else __syncthreads();
  }

#pragma unroll
  for (auto& row : sums) {
#pragma unroll
    for (auto& fragment : row) gather(fragment);
  }
  if constexpr (TENSOR_CORES) {  // they multiply codes times block scales, which is exact
    for_each_run(sums, corner, [&](Sum* run, Element e) {
      for (unsigned v = 0; v < Output::WIDTH; ++v) {
        run[v] = with_tensor_scale<XMatrix>(run[v], x_tensor_scale, {e.matrix, min(e.i, m - 1), 0});
        run[v] = with_tensor_scale<WMatrix>(run[v], w_tensor_scale, {e.matrix, min(e.j + v, N - 1), 0});
      }
    });
  }
  for_each_run(sums, corner, [&](const Sum* run, Element e) {
    if (writes_sums() && e.i < m && (N % COLUMNS == 0 || e.j < N)) write_run(run, e, bias, y);
  });
}
