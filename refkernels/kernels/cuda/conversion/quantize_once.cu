// Quantizes in one pass, under a tensor scale that is given: as a number, or in device memory.
// The peaks only tell a caller who asks whether the values and that scale were fit to use.

__device__ float value_of(float number) { return number; }
__device__ float value_of(const char* address) { return load_float<GIVEN_TYPE>(address); }

extern "C" __global__ void __launch_bounds__(THREADS)
quantize_once(const char* source, Given given, unsigned* peaks, char* codes, char* scales,
              float* tensor_scale, unsigned lines, unsigned padded_lines) {
  const float factor = value_of(given);
  if (blockIdx.x == 0 && threadIdx.x == 0) *tensor_scale = factor;
  const unsigned peak = largest_in_block(encode(source, factor, codes, scales, lines, padded_lines));
  const bool usable = factor > 0.0f && __float_as_uint(factor) < INFINITE;
  if (threadIdx.x == 0) peaks[blockIdx.x] = usable ? peak : INFINITE;
}
