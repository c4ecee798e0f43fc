// A grouped product of any types and layouts. A warp sums one output, decoding as the CPU does.

extern "C" __global__ void __launch_bounds__(256)
grouped_floor(const char* x, const char* codes, const char* scales, const char* tensor_scale,
              const char* bias, const char* ids, char* y, unsigned pairs) {
  const Work work;
  if (!work.before(pairs)) return;
  const auto [line, pair, lane] = work.item();
  const unsigned expert = expert_of(ids, pair);
  Sum sum = 0;
  if (offsets_decrease(ids)) {
    sum = not_a_number();
  } else if (expert < EXPERTS) {
    const Reader<W> w = {codes, scales, tensor_scale};
    for (unsigned k = lane; k < K; k += 32) {
      sum += Sum(load_float<X::TYPE>(address_of<X>(x, {0, pair, k}))) * w.read({expert, line, k});
    }
    sum = sum_over_warp(sum);
    if (HAS_BIAS) sum += load_float<Bias::TYPE>(address_of<Bias>(bias, {expert, pair, line}));
  }
  if (lane == 0) store_float<Y::TYPE>(address_of<Y>(y, {0, pair, line}), sum);
}
