// The cmma leaf: wmma on 16 x 16 x 16. Which lane holds which value is hidden, so codes are decoded
// into a tile of shared memory that each warp has to itself, and the sums leave through it too.

struct Fragment {
  unsigned word[8];
};

__device__ unsigned scratch() { return STAGES * STAGE_BYTES + threadIdx.x / 32 * 16 * 16 * sizeof(float); }

// A is [line, k] to wmma, and B is [k, line]. The scratch tile is always [line, k].
template <typename S>
constexpr bool ROW_MAJOR = (S::K_MAJOR || S::BITS < 16) == S::IS_LEFT;

template <typename S>
__device__ Fragment load_fragment(unsigned stage, unsigned i, unsigned k) {
  unsigned corner = byte_of<S>(stage, S::from(threadIdx.x / 32 * 32, i, k, 0)), stride = S::ROW_STRIDE;
  if constexpr (S::BITS < 16) {
    const Vector decoded = read_halves<S>(stage, i, k);
    corner = scratch(), stride = 16;
    __syncwarp();  // the last fragment has left the tile
    at<Vector>(shared_memory() + corner + threadIdx.x % 32 * sizeof(Vector)) = decoded;
    __syncwarp();
  }
  Fragment fragment;
  wmma_load<LEAF_TYPE, S::IS_LEFT, ROW_MAJOR<S>>(fragment.word, shared_start() + corner, stride);
  return fragment;
}

__device__ void multiply(float (&sums)[8], const Fragment& a, const Fragment& b, unsigned) {
  wmma<LEAF_TYPE, ROW_MAJOR<X>, ROW_MAJOR<W>>(sums, a.word, b.word);
}

// Leaves each lane with half of one row.
__device__ void gather(float (&sums)[8]) {
  __syncwarp();
  wmma_store(shared_start() + scratch(), sums);
  __syncwarp();
#pragma unroll
  for (unsigned half = 0; half < 2; ++half) {
    const Vector four = at<Vector>(shared_memory() + scratch() + (threadIdx.x % 32 * 2 + half) * sizeof(Vector));
#pragma unroll
    for (unsigned v = 0; v < 4; ++v) sums[4 * half + v] = __uint_as_float(four.word[v]);
  }
}

__device__ bool writes_sums() { return true; }
