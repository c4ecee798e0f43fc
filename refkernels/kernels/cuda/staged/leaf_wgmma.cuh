// The wgmma leaf: a warpgroup gives the left operand in registers, and the instruction reads the
// right one from the stage. Each 16 k are a group, whose registers load while the last group runs.

// Adds one stage to the sums. When it returns, the stage is no longer in use.
__device__ void multiply_stage(unsigned step, Sums& sums) {
  const unsigned stage = shared_start() + stage_of(step);
  pin(sums);
#pragma unroll
  for (unsigned k = 0; k < K_STEPS; ++k) {
    Vector a[M_STEPS];
#pragma unroll
    for (unsigned i = 0; i < M_STEPS; ++i) {
      a[i] = load_matrices<!X::K_MAJOR>(byte_of<X>(stage, X::from(threadIdx.x, i, k, 0)));
    }
    begin_wgmmas();
#pragma unroll
    for (unsigned j = 0; j < N_STEPS; ++j) {
      constexpr unsigned ROW_BYTES = W::ROW_STRIDE * W::BITS / 8;
      const auto b = descriptor<ROW_BYTES>(byte_of<W>(stage, W::from(threadIdx.x, j, k, 0)), 8 * ROW_BYTES);
#pragma unroll
      for (unsigned i = 0; i < M_STEPS; ++i) wgmma<LEAF_TYPE, W::K_MAJOR>(sums[i][j], a[i].word, b);
    }
    commit_wgmmas();
    wait_for_wgmmas<1>();
  }
  wait_for_wgmmas<0>();
  pin(sums);
}

__device__ void gather(float (&)[Output::VALUES]) {}
__device__ bool writes_sums() { return true; }
