// Arithmetic on tiles, value by value. Numbers, Rows, windows and coordinates spread over the axes they lack.

// The axes that an operand has, as a bit for each ID. That of NoAxis is always set.
template <typename X>
__device__ constexpr unsigned axes_of() {
  if constexpr (KIND_OF<X> == Kind::other) return 1;
  else if constexpr (KIND_OF<X> == Kind::formula) return X::AXES;
  else return 1 | 1 << X::I::ID | 1 << X::J::ID;
}

// Each value's coordinate along the axis A, as an int.
template <typename A>
struct Coordinates {
  static constexpr Kind KIND = Kind::formula;
  static constexpr unsigned AXES = 1 | 1 << A::ID;
  A along;

  template <typename T>
  __device__ auto value_in(const T& tile, unsigned v) const { return int(along.at(tile.template place<A>(v))); }
};

template <typename Stated>
__device__ Coordinates<Axis<Stated>> coordinates(Axis<Stated> along) { return {along}; }

// `f` of some operands, which is worked out once it is known at which places.
template <typename F, typename... Operands>
struct Formula {
  F f;

  template <typename T, typename... V>
  __device__ auto value_in(const T&, unsigned, V... values) const { return f(values...); }
};

template <typename F, typename First, typename... Rest>
struct Formula<F, First, Rest...> {
  static constexpr Kind KIND = Kind::formula;
  static constexpr unsigned AXES = (axes_of<First>() | ... | axes_of<Rest>());
  First first;
  Formula<F, Rest...> rest;

  __device__ Formula(F f, const First& first, const Rest&... rest) : first(first), rest{f, rest...} {}

  template <typename T, typename... V>
  __device__ auto value_in(const T& tile, unsigned v, V... values) const {
    return rest.value_in(tile, v, values..., value_of(first, tile, v));
  }
};

template <Kind KIND, typename First, typename... Rest>
__device__ auto first_of_kind(const First& first, const Rest&... rest) {
  if constexpr (KIND_OF<First> == KIND) return first;
  else return first_of_kind<KIND>(rest...);
}

// `f` of the operands' values at each place. That is Sums if an operand is, or else Rows if an operand
// is and no other has a further axis, or else a formula.
template <typename F, typename... X>
__device__ auto elementwise(F f, const X&... x) {
  const Formula<F, decltype(as_values(x))...> formula(f, as_values(x)...);
  constexpr bool IS_SUMS = ((KIND_OF<X> == Kind::sums) || ...);
  constexpr bool IS_ROWS = ((KIND_OF<X> == Kind::rows && axes_of<X>() == decltype(formula)::AXES) || ...);
  if constexpr (IS_SUMS || IS_ROWS) {
    auto result = first_of_kind<IS_SUMS ? Kind::sums : Kind::rows>(x...);
    result = formula;
    return result;
  } else {
    return formula;
  }
}

// The overloads below stand aside unless an operand is a tile.
template <typename... X> constexpr bool ANY_TILE = (int(KIND_OF<X>) || ...);

#define UNARY(name, result)                     \
  template <typename X, OnlyIf<ANY_TILE<X>> = 0> \
  __device__ auto name(const X& x) { return elementwise([](Sum a) { return result; }, x); }

UNARY(operator-, -a)
UNARY(abs, fabs(a))
UNARY(erf, erf(a))
UNARY(exp, exp(a))
UNARY(log, log(a))
UNARY(sqrt, sqrt(a))
UNARY(tanh, tanh(a))

// Each has a struct in place of a generic lambda, which NVRTC takes for host code. Coordinates stay ints.
#define BINARY(name, Operation, result)                                                      \
  struct Operation {                                                                         \
    template <typename A, typename B>                                                        \
    __device__ auto operator()(A a, B b) const { return result; }                            \
  };                                                                                         \
  template <typename X, typename Y, OnlyIf<ANY_TILE<X, Y>> = 0>                              \
  __device__ auto name(const X& x, const Y& y) { return elementwise(Operation(), x, y); }
#define ARITHMETIC(sign, Operation)                                                          \
  BINARY(operator sign, Operation, a sign b)                                                 \
  template <typename X, typename Y, OnlyIf<ANY_TILE<X>> = 0>                                 \
  __device__ void operator sign##=(X&& x, const Y& y) { x = x sign y; }

ARITHMETIC(+, Plus)
ARITHMETIC(-, Minus)
ARITHMETIC(*, Times)
ARITHMETIC(/, Over)
BINARY(operator%, Remainder, a % b)
BINARY(operator<, Less, a < b)
BINARY(operator<=, AtMost, a <= b)
BINARY(operator>, Greater, a > b)
BINARY(operator>=, AtLeast, a >= b)
BINARY(operator==, Equal, a == b)
BINARY(operator!=, Unequal, a != b)
BINARY(operator&&, Both, a && b)
BINARY(operator||, EitherHolds, a || b)
BINARY(min, Smaller, fmin(Sum(a), Sum(b)))
BINARY(max, Larger, fmax(Sum(a), Sum(b)))

template <typename C, typename X, typename Y, OnlyIf<ANY_TILE<C, X, Y>> = 0>
__device__ auto where(const C& condition, const X& x, const Y& y) {
  return elementwise([](bool holds, Sum a, Sum b) { return holds ? a : b; }, condition, x, y);
}

#undef UNARY
#undef BINARY
#undef ARITHMETIC
