// Decodes a quantized matrix, or copies floats, into a float matrix. Where the layouts allow it a thread takes
// WIDTH codes of one block with one load, and writes them with one store.

template <unsigned COUNT>
__device__ void convert_run(Reader<Source> source, Element e, char* target) {
  if constexpr (COUNT == 1) {
    store_float<Target::TYPE>(target, source.read<SCALED>(e));
  } else {
    const unsigned codes = load_codes<COUNT, bits_of(Source::CODE)>(source.values, Source::values_at(e));
    const auto decoded = decode_run<Source::CODE, Target::TYPE, COUNT>(codes, source.scale<SCALED>(e));
    at<Run<sizeof(decoded)>>(target) = decoded;
  }
}

extern "C" __global__ void __launch_bounds__(256)
NAME(const char* values, const char* scales, const char* tensor_scale, char* target, unsigned rows) {
  const Work work;
  if (!work.before(rows)) return;
  const Element e = work.item(1, WIDTH);
  convert_run<WIDTH>({values, scales, tensor_scale}, e, address_of<Target>(target, e));
}
