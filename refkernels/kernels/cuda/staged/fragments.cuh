// For the leaves that take both operands in registers, by their `load_fragment` and `multiply`.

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
