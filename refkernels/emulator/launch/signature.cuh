// Follows a user's source, and leaves the types of kernels' parameters in variables. PTX itself
// tells neither a pointer from an integer nor what it points to. Every name has a prefix, because
// the source may have defined macros such as N, T or size.

// NumPy's kind and size of a number, as in 'f' and 4, or zeros. Then whether it is a pointer.
// The kind is 'B' for bfloat16, and 'v' for a vector of floats of that size.
struct rk_Type { char rk_kind, rk_size, rk_pointer; };
template <int rk_N> struct rk_Types { rk_Type rk_each[rk_N + 1]; };

template <char rk_K, char rk_S, char rk_P> struct rk_Is {
  static constexpr char rk_kind = rk_K, rk_size = rk_S, rk_pointer = rk_P;
};
template <class rk_T, bool = __is_enum(rk_T)> struct rk_Other : rk_Is<0, 0, 0> {};
template <class rk_T> struct rk_Other<rk_T, true> : rk_Is<'i', sizeof(rk_T), 0> {};
template <class rk_T> struct rk_Of : rk_Other<rk_T> {};
template <class rk_T> struct rk_Of<const rk_T> : rk_Of<rk_T> {};
template <class rk_T> struct rk_Of<volatile rk_T> : rk_Of<rk_T> {};
template <class rk_T> struct rk_Of<const volatile rk_T> : rk_Of<rk_T> {};
template <class rk_T> struct rk_Of<rk_T*>
    : rk_Is<rk_Of<rk_T>::rk_pointer ? 0 : rk_Of<rk_T>::rk_kind, rk_Of<rk_T>::rk_size, 1> {};

#define RK_NUMBER(KIND, T) template <> struct rk_Of<T> : rk_Is<KIND, sizeof(T), 0> {};
#define RK_INTEGERS(T) RK_NUMBER('i', signed T) RK_NUMBER('u', unsigned T)
RK_NUMBER('b', bool)
RK_NUMBER('i', char)
RK_NUMBER('f', float)
RK_NUMBER('f', double)
struct __half;
struct __half2;
struct __nv_bfloat16;
struct __nv_bfloat162;
#define RK_POINTER(KIND, SIZE, T) \
  template <> struct rk_Of<T*> : rk_Is<KIND, SIZE, 1> {}; \
  template <> struct rk_Of<const T*> : rk_Of<T*> {};
RK_POINTER('f', 2, __half)
RK_POINTER('f', 2, __half2)
RK_POINTER('B', 2, __nv_bfloat16)
RK_POINTER('B', 2, __nv_bfloat162)
RK_POINTER('v', 4, float2)
RK_POINTER('v', 4, float3)
RK_POINTER('v', 4, float4)
RK_POINTER('v', 8, double2)
RK_INTEGERS(char)
RK_INTEGERS(short)
RK_INTEGERS(int)
RK_INTEGERS(long)
RK_INTEGERS(long long)

template <class... rk_T> __device__ constexpr rk_Types<sizeof...(rk_T)> rk_types(void (*)(rk_T...)) {
  return {{{rk_Of<rk_T>::rk_kind, rk_Of<rk_T>::rk_size, rk_Of<rk_T>::rk_pointer}...}};
}

// Taking a kernel's address instantiates a template, and leaves its mangled name in the PTX.
#define RK_PROBE(NUMBER, ...) extern "C" { \
  __device__ auto refkernels_kernel_##NUMBER = &__VA_ARGS__; \
  __device__ auto refkernels_types_##NUMBER = rk_types(decltype(&__VA_ARGS__)(nullptr)); \
}
