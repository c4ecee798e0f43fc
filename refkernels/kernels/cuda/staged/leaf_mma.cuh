// The mma leaf: two m16n8k16 side by side, with each lane's registers in plain view.

using Fragment = Vector;

template <typename S>
__device__ Fragment load_fragment(unsigned stage, unsigned i, unsigned k) {
  if constexpr (S::BITS < 16) {
    return read_halves<S>(stage, i, k);
  } else {
    return load_matrices<!S::K_MAJOR>(shared_start() + byte_of<S>(stage, S::from(threadIdx.x, i, k, 0)));
  }
}

__device__ void multiply(float (&sums)[8], const Fragment& a, const Fragment& b, unsigned) {
  mma<LEAF_TYPE>(sums, a.word, b.word[0], b.word[1]);
  mma<LEAF_TYPE>(sums + 4, a.word, b.word[2], b.word[3]);
}

__device__ void gather(float (&)[8]) {}
__device__ bool writes_sums() { return true; }
