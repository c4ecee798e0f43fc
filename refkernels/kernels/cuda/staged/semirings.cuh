// What a sum and a product mean. `step` folds one pair of values into a sum. NaN always wins.

template <typename T>
struct SumProduct {
  static constexpr bool ZEROS_ARE_IDLE = true;
  __device__ static T identity() { return 0; }
  __device__ static T fold(T sum, T value) { return sum + value; }
  __device__ static T step(T sum, T a, T b) { return fma(a, b, sum); }
};

template <typename T, bool IS_MIN>
struct Tropical {
  static constexpr bool ZEROS_ARE_IDLE = false;
  __device__ static T identity() { return __uint_as_float(IS_MIN ? 0x7F800000 : 0xFF800000); }
  __device__ static T fold(T sum, T value) {
    return (IS_MIN ? value < sum : value > sum) || value != value ? value : sum;
  }
  __device__ static T step(T sum, T a, T b) { return fold(sum, a + b); }
};

template <typename T>
using MinSum = Tropical<T, true>;

template <typename T>
using MaxSum = Tropical<T, false>;
