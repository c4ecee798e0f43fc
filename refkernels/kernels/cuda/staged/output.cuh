// A thread's sums, and their way into y. `Output` and the names in capitals come from output.py.

using Sums = Sum[M_STEPS][N_STEPS][Output::VALUES];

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

__device__ void reset(Sums& sums) {
  for_each_run(sums, {}, [](Sum* run, Element) {
    for (unsigned v = 0; v < Output::WIDTH; ++v) run[v] = Semiring::identity();
  });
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
    if (ACCUMULATE) sum = Semiring::fold(sum, get_float<Y::TYPE>(before, v));
    put_float<Y::TYPE>(after, v, sum);
  }
  target = after;
}

// `corner` is the place in y of the block's first sum.
__device__ void write_sums(Sums& sums, Element corner, const char* x_tensor_scale, const char* w_tensor_scale,
                           const char* bias, char* y, unsigned m) {
  if constexpr (TENSOR_CORES) {  // they multiply codes times block scales, which is exact
    for_each_run(sums, corner, [&](Sum* run, Element e) {
      for (unsigned v = 0; v < Output::WIDTH; ++v) {
        run[v] = with_tensor_scale<XMatrix>(run[v], x_tensor_scale, {e.matrix, min(e.i, m - 1), 0});
        run[v] = with_tensor_scale<WMatrix>(run[v], w_tensor_scale, {e.matrix, min(e.j + v, N - 1), 0});
      }
    });
  }
  for_each_run(sums, corner, [&](const Sum* run, Element e) {
    if (e.i < m && (!Output::IS_RAGGED || e.j < N)) write_run(run, e, bias, y);
  });
}
