// Decodes a quantized matrix, or copies floats, into a float matrix. Where the layouts allow it a thread takes
// WIDTH codes of one block with one load, and writes them with one store.

template <unsigned COUNT>
__device__ void convert_run(Reader<Source> source, Element e, char* target) {
  if constexpr (COUNT == 1) {
    store_float<Target::TYPE>(target, source.read<SCALED>(e));
  } else {
    constexpr unsigned BITS = bits_of(Source::CODE);
    const unsigned codes = at<Run<COUNT * BITS / 8>>(source.values + (Source::values_at(e) * BITS >> 3)).word[0];
    const float scale = source.scale<SCALED>(e);
    Run<COUNT * bytes_of(Target::TYPE)> decoded = {};
#pragma unroll
    for (unsigned i = 0; i < COUNT; ++i) {
      put_float<Target::TYPE>(decoded, i, __fmul_rn(code_value<Source::CODE>(codes >> BITS * i), scale));
    }
    at<decltype(decoded)>(target) = decoded;
  }
}

extern "C" __global__ void __launch_bounds__(256)
NAME(const char* values, const char* scales, const char* tensor_scale, char* target, unsigned rows) {
  const Work work;
  if (!work.before(rows)) return;
  const Element e = work.item(1, WIDTH);
  convert_run<WIDTH>({values, scales, tensor_scale}, e, address_of<Target>(target, e));
}
