// Quantizes in two passes, since the tensor scale follows from the largest magnitude of all.

extern "C" __global__ void __launch_bounds__(THREADS)
find_peaks(const char* source, unsigned* peaks, unsigned lines) {
  unsigned peak = 0;
  for (Work work; work.before(lines); work.advance()) {
    float values[BLOCK];
    peak = max(peak, load_block(source, work.item(1, BLOCK), values));
  }
  peak = largest_in_block(peak);
  if (threadIdx.x == 0) peaks[blockIdx.x] = peak;
}

extern "C" __global__ void __launch_bounds__(THREADS)
quantize(const char* source, const unsigned* peaks, char* codes, char* scales, float* tensor_scale,
         unsigned lines, unsigned padded_lines) {
  unsigned peak = 0;
  for (unsigned i = threadIdx.x; i < gridDim.x; i += THREADS) peak = max(peak, peaks[i]);
  peak = largest_in_block(peak);
  const float factor = peak ? not_zero(__fdiv_rn(__uint_as_float(peak), 6.0f * 448.0f)) : 1.0f;
  if (blockIdx.x == 0 && threadIdx.x == 0) *tensor_scale = factor;
  encode(source, factor, codes, scales, lines, padded_lines);
}
