// Which expert a (token, slot) pair is sent to. `ids` holds an expert for each pair, or with
// BY_OFFSETS the first pair of each expert and then the end of the last.

__device__ int read_id(const char* ids, unsigned i) { return at<int>(ids + id_at(i) * sizeof(int)); }

// EXPERTS or more means none. Offsets must not decrease.
__device__ unsigned expert_of(const char* ids, unsigned pair) {
  if constexpr (!BY_OFFSETS) return read_id(ids, pair);  // a negative id wraps to a large one
  unsigned low = 0, high = EXPERTS + 1;  // they close in on the offsets that the pair has reached
  while (low < high) {
    const unsigned middle = (low + high) / 2;
    if (read_id(ids, middle) <= int(pair)) low = middle + 1; else high = middle;
  }
  return low - 1;
}

// A whole warp asks. A kernel cannot raise an error, so its caller then makes all of y NaN.
__device__ bool offsets_decrease(const char* ids) {
  if constexpr (!BY_OFFSETS) return false;
  bool found = false;
  for (unsigned e = threadIdx.x % 32; e < EXPERTS; e += 32) found |= read_id(ids, e) > read_id(ids, e + 1);
  return __any_sync(~0u, found);
}

__device__ float not_a_number() { return __uint_as_float(0x7FFFFFFF); }

template <typename T>
__device__ T sum_over_warp(T value) {
#pragma unroll
  for (unsigned distance = 16; distance > 0; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
  return value;
}
