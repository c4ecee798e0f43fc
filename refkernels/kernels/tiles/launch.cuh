// Checks a kernel's parameters against what a TileKernel passes to it.

template <typename T> constexpr bool IS_FLOAT = SAME<T, float> || SAME<T, double>;
template <typename T> constexpr bool IS_POINTER = false;
template <typename T> constexpr bool IS_POINTER<T*> = true;

template <typename Parameter> __device__ void take(Parameter);
template <typename Given> __device__ Given given();
template <typename Parameter, typename Given, typename = void> constexpr bool CONVERTS = false;
template <typename Parameter, typename Given>
constexpr bool CONVERTS<Parameter, Given, decltype(take<Parameter>(given<Given>()))> = true;

template <typename Parameter, typename Given>
__device__ constexpr auto check_argument() {
  constexpr bool IS_NUMBER = IS_FLOAT<Given> || SAME<Given, int> || SAME<Given, long long>;
  static_assert(IS_NUMBER || IS_POINTER<Given> || CONVERTS<Parameter, Given>,
                "the kernel's first parameters must be its operands in their order, as in 'XTensor x'");
  static_assert(CONVERTS<Parameter, Given>, "an argument after the operands does not have its parameter's type");
  static_assert(IS_FLOAT<Parameter> || !IS_FLOAT<Given>, "a float was given for an integer parameter");
  static_assert(IS_FLOAT<Parameter> || !SAME<Given, long long> || sizeof(Parameter) == 8, "an integer argument does not fit in its parameter");
  return true;
}

template <typename Kernel, typename... Given>
struct Call;

template <typename... Parameters, typename... Given>
struct Call<void(Parameters...), Given...> {
  static_assert(sizeof...(Parameters) == sizeof...(Given), "the kernel must have a parameter for each operand, and then one for each further argument");
  static_assert((check_argument<Parameters, Given>() && ...));
};

// The launcher calls the user's function, which comes after it, through this.
template <typename... Given>
__device__ __forceinline__ void call_kernel(Given... arguments);

#define DEFINE_CALL(body)                                           \
  template <typename... Given>                                      \
  __device__ __forceinline__ void call_kernel(Given... arguments) { \
    static_assert(sizeof(Call<decltype(body), Given...>));          \
    body(arguments...);                                             \
  }
