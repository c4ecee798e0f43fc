// Turns cuBLAS's float32 sums into y: the tensor scales, the bias, and one rounding.

extern "C" __global__ void __launch_bounds__(256)
finish(const char* sums, const char* x_tensor_scale, const char* w_tensor_scale, const char* bias,
       char* y, unsigned m) {
  const Work work;
  if (!work.before(m)) return;
  const Element e = work.item();
  float value = at<float>(address_of<Sums>(sums, e));
  value = with_tensor_scale<X>(value, x_tensor_scale, {e.matrix, e.i, 0});
  value = with_tensor_scale<W>(value, w_tensor_scale, {e.matrix, e.j, 0});
  const float added = HAS_BIAS ? float(load_float<Bias::TYPE>(address_of<Bias>(bias, e))) : 0.0f;
  write_output<Y::TYPE, HAS_BIAS, ACCUMULATE>(address_of<Y>(y, e), value, added);
}
