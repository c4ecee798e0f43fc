// The block-scaled leaf of sm_120a: two m16n8k64 side by side, on NVFP4 codes and scales as stored.

struct Fragment {
  Vector codes;
  unsigned scales[2];  // A has one word, and B one for each instruction
};

template <typename S>
__device__ Fragment load_fragment(unsigned stage, unsigned i, unsigned k) {
  using Scales = typename S::Scales;
  Fragment fragment = {load_matrices<false>(shared_start() + byte_of<S>(stage, S::from(threadIdx.x, i, k, 0)))};
#pragma unroll
  for (unsigned half = 0; half < (S::IS_LEFT ? 1 : 2); ++half) {
    fragment.scales[half] = at<unsigned>(shared_memory() + byte_of<Scales>(stage, Scales::from(threadIdx.x, i, k, half)));
  }
  return fragment;
}

__device__ void multiply(float (&sums)[8], const Fragment& a, const Fragment& b, unsigned) {
  mma_block_scaled(sums, a.codes, a.scales[0], b.codes.word, b.scales[0]);
  mma_block_scaled(sums + 4, a.codes, a.scales[0], b.codes.word + 2, b.scales[1]);
}

__device__ void gather(float (&)[8]) {}
__device__ bool writes_sums() { return true; }
