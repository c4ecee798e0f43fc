// Floats to NVFP4, with the CPU quantizer's operations in the CPU quantizer's order, so that the
// bits are the same. A thread takes a block of 16 values at a time.
//
// Magnitudes are compared as integers. That orders them rightly, and NaN and infinity win.

constexpr unsigned MAGNITUDE = 0x7FFFFFFF, INFINITE = 0x7F800000, NAN_SCALE = 0x7F, BLOCK = 16;

// Returns the largest magnitude's bits. What lies past k reads as zero.
__device__ unsigned load_block(const char* source, Element e, float (&values)[BLOCK]) {
  unsigned peak = 0;
#pragma unroll
  for (unsigned first = 0; first < BLOCK; first += WIDTH) {
    Run<WIDTH * bytes_of(Source::TYPE)> run = {};
    if (e.j + first < K) run = at<decltype(run)>(address_of<Source>(source, {e.matrix, e.i, e.j + first}));
#pragma unroll
    for (unsigned i = 0; i < WIDTH; ++i) {
      values[first + i] = get_float<Source::TYPE>(run, i);
      peak = max(peak, __float_as_uint(values[first + i]) & MAGNITUDE);
    }
  }
  return peak;
}

__device__ unsigned largest_in_block(unsigned mine) {
  __shared__ unsigned by_warp[THREADS / 32];
#pragma unroll
  for (unsigned lanes = 16; lanes > 0; lanes /= 2) mine = max(mine, __shfl_xor_sync(~0u, mine, lanes));
  if (threadIdx.x % 32 == 0) by_warp[threadIdx.x / 32] = mine;
  __syncthreads();
#pragma unroll
  for (unsigned other : by_warp) mine = max(mine, other);
  return mine;
}

// Zero would divide by zero, so it becomes the smallest subnormal.
__device__ float not_zero(float value) { return __uint_as_float(max(__float_as_uint(value), 1u)); }

// Encodes this thread's blocks under the tensor scale `factor`. Returns their largest magnitude's bits.
__device__ unsigned encode(const char* source, float factor, char* codes, char* scales, unsigned lines,
                           unsigned padded_lines) {
  unsigned largest = 0;
  for (Work work; work.before(padded_lines); work.advance()) {
    const Element e = work.item(1, BLOCK);
    Run<BLOCK / 2> packed = {};
    unsigned scale = 0;  // padding is zero
    if (e.i < lines && e.j < K) {
      float values[BLOCK];
      const unsigned peak = load_block(source, e, values);
      const float wanted = __fdiv_rn(__uint_as_float(peak), __fmul_rn(6.0f, factor));
      scale = peak < INFINITE ? nearest_scale(wanted == 0.0f ? 1.0f : wanted) : NAN_SCALE;
      const float step = not_zero(__fmul_rn(scale_value(scale), factor));
#pragma unroll
      for (unsigned i = 0; i < BLOCK; ++i) packed.word[i / 8] |= nearest_code(__fdiv_rn(values[i], step)) << i % 8 * 4;
      largest = max(largest, peak);
    }
    at<decltype(packed)>(codes + (Target::values_at(e) >> 1)) = packed;
    scales[Target::scales_at(e)] = scale;
  }
  return largest;
}
