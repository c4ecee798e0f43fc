// The register and the interleaved leaves: ordinary arithmetic, under any semiring. A sum belongs
// to LANES threads, each of which takes its own run of k: one thread, or a whole warp.

struct Fragment {
  Sum value[LEAF_DEPTH / LANES];
};

template <typename S>
__device__ Fragment load_fragment(unsigned stage, unsigned i, unsigned k) {
  Fragment fragment;
  read_values<S>(stage, i, k, fragment.value);
  return fragment;
}

// The stage holds zeros past k, which only the ordinary product can take for nothing.
__device__ void multiply(Sum (&sum)[1], const Fragment& a, const Fragment& b, unsigned first_k) {
#pragma unroll
  for (unsigned v = 0; v < LEAF_DEPTH / LANES; ++v) {
    if (Semiring::ZEROS_ARE_IDLE || K % DEPTH == 0 || int(v) < int(K - first_k)) {
      sum[0] = Semiring::step(sum[0], a.value[v], b.value[v]);
    }
  }
}

__device__ void gather(Sum (&sum)[1]) {
#pragma unroll
  for (unsigned lanes = LANES / 2; lanes > 0; lanes /= 2) {
    sum[0] = Semiring::fold(sum[0], __shfl_xor_sync(~0u, sum[0], lanes));
  }
}

__device__ bool writes_sums() { return threadIdx.x % LANES == 0; }
