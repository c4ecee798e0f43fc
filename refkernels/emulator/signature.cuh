// Follows a user's source, and leaves the types of KERNEL's parameters in a variable. PTX itself
// tells neither a pointer from an integer nor what it points to.
namespace refkernels_signature {

// NumPy's kind and size of a number, as in 'f' and 4, or zeros. Then whether it is a pointer.
struct Type { char kind, size, pointer; };
template <int N> struct Types { Type each[N + 1]; };

template <class T> struct Of { static constexpr char kind = 0, size = 0, pointer = 0; };
template <class T> struct Of<const T> : Of<T> {};
template <class T> struct Of<volatile T> : Of<T> {};
template <class T> struct Of<const volatile T> : Of<T> {};
template <class T> struct Of<T*> {
  static constexpr char kind = Of<T>::pointer ? 0 : Of<T>::kind, size = Of<T>::size, pointer = 1;
};

#define REFKERNELS_NUMBER(KIND, T) \
  template <> struct Of<T> { static constexpr char kind = KIND, size = sizeof(T), pointer = 0; };
#define REFKERNELS_INTEGERS(T) REFKERNELS_NUMBER('i', signed T) REFKERNELS_NUMBER('u', unsigned T)
REFKERNELS_NUMBER('b', bool)
REFKERNELS_NUMBER('i', char)
REFKERNELS_NUMBER('f', float)
REFKERNELS_NUMBER('f', double)
REFKERNELS_INTEGERS(char)
REFKERNELS_INTEGERS(short)
REFKERNELS_INTEGERS(int)
REFKERNELS_INTEGERS(long)
REFKERNELS_INTEGERS(long long)

template <class... P> __device__ constexpr Types<sizeof...(P)> types(void (*)(P...)) {
  return {{{Of<P>::kind, Of<P>::size, Of<P>::pointer}...}};
}

}  // namespace refkernels_signature

extern "C" {
__device__ auto refkernels_types = refkernels_signature::types(decltype(&KERNEL)(nullptr));
}
