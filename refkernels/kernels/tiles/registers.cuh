// Values in the threads' registers.

// Which thread holds which sum of a tile over the axes I and J. Python states those that fit the leaf.
//   row(thread, slot), row_slot(v)         a thread's rows, and the one in which its value v lies
//   column(thread, v)                      the column of that value
//   ROW_MATES                              the bits in which threads that share a row differ
//   COPIES                                 the bits in which threads that hold the same values differ
//   IS_LEFT_FACTOR                         whether the leaf takes a left factor in just this layout
template <typename I, typename J>
struct Held {
  static constexpr bool EXISTS = false;
};

template <typename I> struct Rows;

// The value of any tile, or of a number, at the place of value `v` of `tile`.
template <typename X, typename T>
__device__ auto value_of(const X& x, const T& tile, unsigned v) {
  if constexpr (KIND_OF<X> == Kind::other) return x;
  else return x.value_in(tile, v);
}

// Sums may owe work before they can be read. See sums.cuh.
template <typename X>
__device__ auto as_values(const X& x) {
  if constexpr (KIND_OF<X> == Kind::sums) return x.final_values();
  else return x;
}

// A thread's share of one tile.
template <typename I_, typename J_>
struct Values {
  using I = I_;
  using J = J_;
  using H = Held<I, J>;
  static_assert(H::EXISTS, "the leaf has no sums over these axes: on tensor cores a warp takes 16 or more of the "
                           "first axis and 8 or more of the second, so swap them or widen their tiles");
  static constexpr Kind KIND = SAME<J, NoAxis> ? Kind::rows : Kind::sums;

  I i;
  J j;
  Sum value[H::VALUES];

  __device__ Values(I i, J j, Sum fill) : i(i), j(j) {
    mark_in_use<H>();
    EACH(v, H::VALUES) value[v] = fill;
  }

  // Where value `v` lies in the tile, along the axis A.
  template <typename A>
  __device__ static auto place(unsigned v) {
    static_assert(HAS_AXIS<Values, A> || A::TILE == 1, "a tile in this arithmetic has an axis that the result lacks");
    if constexpr (A::TILE == 1) return 0u;
    else if constexpr (SAME<A, I>) return H::row(threadIdx.x, H::row_slot(v));
    else return H::column(threadIdx.x, v);
  }

  __device__ bool inside(unsigned v) const { return i.has(place<I>(v)) & j.has(place<J>(v)); }

  template <typename T>
  __device__ auto value_in(const T&, unsigned v) const {
    static_assert(SAME<typename T::I, I> && (SAME<typename T::J, J> || SAME<J, NoAxis>),
                  "Sums combine with Sums over the same axes in the same order, and with Rows over their first axis");
    return value[SAME<J, NoAxis> ? T::H::row_slot(v) : v];
  }

  // Replaces each value by `f` of itself and of the others' values at its place.
  template <typename F, typename... Others>
  __device__ auto update(F f, const Others&... others) {
    update_from(f, as_values(others)...);
  }

  // Folds each row into one value, across the lanes that share it. What lies past an edge takes no part.
  template <typename F>
  __device__ Rows<I> fold(F f, Sum identity) const {
    static_assert(H::ROW_MATES < 32, "a fold stays within a warp, and 'warps' shares out these rows' columns");
    Rows<I> rows(i, identity);
    EACH(v, H::VALUES) {
      Sum& folded = rows.value[H::row_slot(v)];
      if (j.has(place<J>(v))) folded = f(folded, value[v]);
    }
    EACH(bit, 5) {
      if (H::ROW_MATES >> bit & 1) rows.update([&](Sum own) { return f(own, __shfl_xor_sync(~0u, own, 1 << bit)); });
    }
    return rows;
  }

 private:
  template <typename F, typename... Others>
  __device__ auto update_from(F f, const Others&... others) {
    EACH(v, H::VALUES) value[v] = f(value[v], value_of(others, *this, v)...);
  }
};

// One value for each row of the Sums whose first axis is I.
template <typename I>
struct Rows : Values<I, NoAxis> {
  __device__ explicit Rows(I i, Sum fill = 0) : Values<I, NoAxis>(i, NoAxis(), fill) {}

  template <typename X>
  __device__ auto operator=(const X& x) {
    this->update([](Sum, Sum given) { return given; }, x);
  }
};
