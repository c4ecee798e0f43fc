// What a sum and a product mean. `step` folds one pair of values into a sum. NaN always wins.

struct SumProduct {
  static constexpr bool ZEROS_ARE_IDLE = true;
  __device__ static Sum identity() { return 0; }
  __device__ static Sum fold(Sum sum, Sum value) { return add_floats(sum, value); }
  __device__ static Sum step(Sum sum, Sum a, Sum b) { return fma_floats(a, b, sum); }
};

template <bool IS_MIN>
struct Tropical {
  static constexpr bool ZEROS_ARE_IDLE = false;
  __device__ static Sum identity() { return IS_MIN ? INFINITY : -INFINITY; }
  __device__ static Sum fold(Sum sum, Sum value) { return (IS_MIN ? value < sum : value > sum) || value != value ? value : sum; }
  __device__ static Sum step(Sum sum, Sum a, Sum b) { return fold(sum, add_floats(a, b)); }
};

using MinSum = Tropical<true>;
using MaxSum = Tropical<false>;
