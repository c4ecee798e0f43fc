// Adds a token's products under their weights, in the order of the slots, and rounds once.

extern "C" __global__ void __launch_bounds__(256)
mix(const char* unmixed, const char* ids, const char* weights, char* y, unsigned tokens) {
  wait_for_earlier_kernels<DEPENDENT>();
  const Work work;
  if (!work.before(tokens)) return;
  const Element e = work.item();
  Sum sum = 0;
#pragma unroll 8
  for (unsigned slot = 0; slot < TOP_K; ++slot) {
    const unsigned pair = e.i * TOP_K + slot;
    if (expert_of(ids, pair) >= EXPERTS) continue;  // nothing was written for it
    const Sum weight = load_float<Weights::TYPE>(address_of<Weights>(weights, {0, e.i, slot}));
    sum += weight * load_float<Y::TYPE>(address_of<Y>(unmixed, {0, pair, e.j}));
  }
  store_float<Mixed::TYPE>(address_of<Mixed>(y, e), sum);
}
