// `Sums`: the accumulators of a tile, of which each warp holds its share in registers.
//
// Some products leave work to do: a tensor scale to apply, wgmma to await, or cmma's opaque fragments
// to unpack. Those products add into `raw`, and the work is owed until the sums are next read, so a
// loop over k does it once. The compiler resolves all of this bookkeeping, and keeps only the array
// that is in use.

// A token for the wgmma products that have been started on some sums.
template <typename Raw>
struct Commit {
  Raw& raw;

  // Afterwards the sums can be read, and the stages that the products read can be overwritten.
  __device__ void wait() const { wait_for_wgmmas<0>(), pin(raw); }

  // Frees the stages of all but the latest product, which goes on running.
  __device__ void wait_for_earlier() const { wait_for_wgmmas<1>(); }
};

// Sums with nothing left owing, as the left factor of another product.
template <typename I, typename J>
struct HeldFactor : Values<I, J>, NotStored {};

template <typename I_, typename J_, typename Semiring_ = SumProduct>
struct Sums : NotStored {
  using I = I_;
  using J = J_;
  using Semiring = Semiring_;
  using Tile = Values<I, J>;
  static constexpr Kind KIND = Kind::sums;
  static constexpr unsigned VALUES = Tile::H::VALUES;
  static_assert(!TENSOR_CORES || Semiring::ZEROS_ARE_IDLE, "tensor cores cannot do min-sum or max-sum; use leaf='register'");

  Tile tile;
  Sum raw[VALUES];

  __device__ Sums(I_ i, J_ j, Semiring_ = {}) : tile(i, j, 0) { reset(); }

  // Back to the semiring's identity.
  __device__ void reset() {
    EACH(v, VALUES) tile.value[v] = raw[v] = Semiring::identity();
    owed = 0, tile_is_identity = true;
  }

  // sums = a * b, and sums += a * b. The axis that the sums lack is contracted.
  template <typename A, typename B>
  __device__ void mm(const A& a, const B& b) {
    using K = typename Product<I, J, A, B>::K;
    reset(), mma(a, b);
  }

  template <typename A, typename B>
  __device__ void mma(const A& a, const B& b) {
    using K = typename Product<I, J, A, B>::K;
    constexpr Type T = Product<I, J, A, B>::TYPE;
    const auto left_factor = as_factor(a);
    Fragments<'A', I, K, T, Either<A::KIND == Kind::sums, HeldFactor<I, K>, A>> left(left_factor);
    Fragments<'B', J, K, T, B> right(b);
    constexpr float SHORTFALL = decltype(left)::SHORTFALL * decltype(right)::SHORTFALL;
    constexpr bool OWES_SCALE = A::OWES_SCALE || B::OWES_SCALE || SHORTFALL != 1;
    if constexpr ((LEAF == Leaf::mma || LEAF == Leaf::registers || LEAF == Leaf::block_scaled) && !OWES_SCALE) {
      multiply_tiles<Semiring, T>(tile.value, left, right, tile_along<K>(left_factor));
      tile_is_identity = false;
    } else {
      // WHO numbers the scales that this product owes, and `raw` is settled first if it owes others.
      // With WHO's complement in DEBT, that is one test of bits, which the compiler resolves in a loop.
      constexpr unsigned WHO = debtor<A>(decltype(left)::SHORTFALL) << 8 | debtor<B>(decltype(right)::SHORTFALL);
      constexpr unsigned DEBT = WHO | ~WHO << 16;
      if (owed & ~DEBT) finish_products(), keep(final_values());
      multiply_tiles<Semiring, T>(raw, left, right, tile_along<K>(left_factor));
      owed = DEBT;
      if constexpr (SCALE_IS_FIXED<A> && SCALE_IS_FIXED<B>) {
        left_scaling = scaling_at(a, 0), right_scaling = scaling_at(b, 0);
        left_scaling.times *= SHORTFALL;
      } else {
        finish_products();
        keep(with_raw([&](Sum sum, unsigned v) { return scaling_at(b, v)(scaling_at(a, v)(sum * SHORTFALL)); }));
      }
    }
  }

  // Decodes a packed factor once, for many products into sums like these. Floats pass through.
  template <Type T = HALF, typename F>
  __device__ auto dequantized(const F& factor) const {
    static_assert((LEAF != Leaf::wgmma && LEAF != Leaf::block_scaled) || !sizeof(F),
                  "'dequantized' is not for wgmma or block_scaled, which read their operands where they lie");
    static_assert(HAS_AXIS<F, I> != HAS_AXIS<F, J>, "a factor has one axis of the sums, and the axis that is contracted");
    using Line = Either<HAS_AXIS<F, I>, I, J>;
    constexpr char ROLE = HAS_AXIS<F, I> ? 'A' : 'B';
    if constexpr (!F::PACKED) return factor;
    else if constexpr (check_factor<ROLE, Line, OtherAxis<F, Line>, F>()) {
      return Decoded<ROLE, Line, OtherAxis<F, Line>, F::EXACT_IN == bit_of(Type::bfloat16) ? Type::bfloat16 : T, F>(factor);
    }
  }

  __device__ Commit<Sum[VALUES]> commit() {
    static_assert(LEAF == Leaf::wgmma || !sizeof(I), "'commit' is for the wgmma leaf; on the others a product is complete when 'mma' returns");
    return {raw};
  }

  // Waits for the products under wgmma, and does nothing under any other leaf.
  __device__ void finish_products() {
    if constexpr (LEAF == Leaf::wgmma) commit().wait();
  }

  template <typename... Any>
  __device__ Sums accumulating(Any...) const {
    static_assert(!sizeof(I), "'accumulating' is for a window; Sums take their semiring when they are made");
    return *this;
  }

  // Replaces each sum by `f` of itself and of the others' values at its place.
  template <typename F, typename... Others>
  __device__ auto update(F f, const Others&... others) {
    Tile updated = final_values();
    updated.update(f, others...);
    keep(updated);
  }

  template <typename X>
  __device__ auto operator=(const X& x) {
    update([](Sum, Sum given) { return given; }, x);
  }

  // Folds each row into one value. What lies past an edge takes no part.
  template <typename F>
  __device__ Rows<I> fold(F f, Sum identity) const {
    static_assert(LEAF != Leaf::cmma || !sizeof(F), "cmma hides which lane holds which sum, so its Sums cannot be folded");
    return final_values().fold(f, identity);
  }
  __device__ Rows<I> row_sum() const { return fold([](Sum a, Sum b) { return a + b; }, 0); }
  __device__ Rows<I> row_max() const { return fold([](Sum a, Sum b) { return fmax(a, b); }, -INFINITY); }

  // Applies the tensor scales of two windows, for a kernel whose stages leave that to it.
  template <typename A, typename B>
  __device__ void scale_by(const A& a, const B& b) {
    keep(final_values());
    EACH(v, VALUES) tile.value[v] = scaling_at(b, v)(scaling_at(a, v)(tile.value[v]));
  }

  // The sums, with nothing left owing.
  __device__ Tile final_values() const {
    return owed ? with_raw([&](Sum sum, unsigned) { return right_scaling(left_scaling(sum)); }) : tile;
  }

 private:
  unsigned owed;  // the DEBT of the products in `raw`, or 0 if there are none
  bool tile_is_identity;
  Scaling left_scaling, right_scaling;

  template <typename F>
  __device__ static constexpr unsigned debtor(float shortfall) { return (F::OWES_SCALE ? 2 * F::Matrix::ID : 0) + (shortfall != 1); }

  template <typename F>
  __device__ static auto as_factor(const F& factor) {
    if constexpr (F::KIND == Kind::sums) return HeldFactor<typename F::I, typename F::J>{factor.final_values(), {}};
    else return factor;
  }

  // The tensor scale of a factor's line at the place of sum `v`.
  template <typename F>
  __device__ static Scaling scaling_at(const F& factor, unsigned v) {
    if constexpr (!F::OWES_SCALE) return {};
    else if constexpr (HAS_AXIS<Tile, typename F::I>) return factor.origin().scaling(Tile::template place<typename F::I>(v), 0);
    else return factor.origin().scaling(0, Tile::template place<typename F::J>(v));
  }

  // The tile, with each of `raw` scaled and folded into it.
  template <typename F>
  __device__ Tile with_raw(F scaled) const {
    Tile all = tile;
    EACH(v, VALUES) all.value[v] = raw[v];
    gather_sums<Semiring>(all.value);
    EACH(v, VALUES) {
      const Sum sum = scaled(all.value[v], v);
      all.value[v] = tile_is_identity ? sum : Semiring::fold(tile.value[v], sum);
    }
    return all;
  }

  __device__ void keep(const Tile& values) {
    EACH(v, VALUES) tile.value[v] = values.value[v], raw[v] = Semiring::identity();
    owed = 0, tile_is_identity = false, left_scaling = right_scaling = {};
  }
};
