// Which expert a (token, slot) pair is sent to. EXPERTS or more means none.

__device__ unsigned expert_of(const char* ids, unsigned pair) {
  const auto id = [&](unsigned i) { return at<int>(ids + id_at(i) * sizeof(int)); };
  if constexpr (!BY_OFFSETS) return id(pair);  // a negative id wraps to a large one
  // Counts the offsets that the pair has reached. Unsorted ones give some expert, or none.
  unsigned low = 0, high = EXPERTS + 1;
  while (low < high) {
    const unsigned middle = (low + high) / 2;
    if (id(middle) <= int(pair)) low = middle + 1; else high = middle;
  }
  return low - 1;
}

template <typename T>
__device__ T sum_over_warp(T value) {
#pragma unroll
  for (unsigned distance = 16; distance > 0; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
  return value;
}
