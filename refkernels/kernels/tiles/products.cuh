// Products of tiles: what is refused, and the steps of each leaf.

// The digits of `axes`, one for each axis in the order listed, that are in the set `wanted`.
__device__ constexpr unsigned long long select_axes(unsigned long long axes, unsigned wanted) {
  return !axes ? 0 : wanted >> axes % 16 & 1 ? select_axes(axes / 16, wanted) * 16 + axes % 16 : select_axes(axes / 16, wanted);
}

// The axis K that the factors A and B contract into sums over I and J.
template <typename I, typename J, typename A, typename B>
struct Contraction {
  static_assert(KIND_OF<A> >= Kind::computed && KIND_OF<B> >= Kind::computed && KIND_OF<A> != Kind::rows && KIND_OF<B> != Kind::rows,
                "a factor is a window, a shared tile, a computed tile, Sums, or the result of 'dequantized'");
  static_assert(KIND_OF<B> != Kind::sums, "Sums can be the left factor of a product, but not the right one");
  static_assert(HAS_AXIS<A, I> && HAS_AXIS<B, J>,
                "the left factor must have the first axis of the sums, and the right factor their second");
  using K = OtherAxis<A, I>;
  static_assert(SAME<K, OtherAxis<B, J>> && !SAME<K, NoAxis> && !SAME<K, J>, "the factors must contract the same axis, which the sums lack");
  static constexpr unsigned BOTH_INDEX = A::Matrix::INDEXED & B::Matrix::INDEXED, CONTRACTED = BOTH_INDEX | 1 << K::ID;
  static_assert(!BOTH_INDEX || select_axes(A::Matrix::AXES, CONTRACTED) == select_axes(B::Matrix::AXES, CONTRACTED),
                "the factors list the axes that they contract in different orders");
};

template <typename F, typename A>
constexpr bool SCALE_VARIES_ALONG = F::OWES_SCALE && (SAME<typename F::I, A> ? F::Matrix::SCALE_VARIES_WITH_I : F::Matrix::SCALE_VARIES_WITH_J);

template <typename F>
constexpr bool SCALE_IS_FIXED =
    !F::OWES_SCALE || !(F::Matrix::SCALE_VARIES_WITH_I || F::Matrix::SCALE_VARIES_WITH_J || F::Matrix::SCALE_VARIES_WITH_INDEX);

// What the leaf asks of one factor, whose line axis is the one that the sums keep.
template <char ROLE, typename Line, typename K, typename F>
__device__ constexpr auto check_factor() {
  static_assert(!F::GATHERED || LEAF == Leaf::mma || LEAF == Leaf::wgmma, "a gathered operand needs the mma leaf, or a 'copy' to shared memory first");
  static_assert(!SCALE_VARIES_ALONG<F, K>, "a factor's tensor scale varies along the contraction, so it cannot wait for the sums; use leaf='register'");
  static_assert(!TENSOR_CORES || F::EXACT_IN || F::Matrix::SCALE != Scale::f32 || !F::PACKED,
                "tensor cores cannot scale these codes, since 16 bits would round their float32 block scales; use leaf='register'");
  static_assert(!TENSOR_CORES || F::EXACT_IN,
                "tensor cores multiply 16-bit floats, and a wider operand is never narrowed silently; cast it, or use leaf='register'");
  if constexpr (F::KIND == Kind::sums) {
    static_assert(LEAF != Leaf::cmma || !sizeof(F), "cmma hides which lane holds which sum, so its Sums cannot be a factor");
    static_assert(LEAF != Leaf::interleaved || !sizeof(F), "under the interleaved leaf Sums cannot be a factor; use leaf='register'");
    static_assert(SAME<typename F::I, Line> && Held<Line, K>::IS_LEFT_FACTOR,
                  "Sums can be a factor only along their second axis, whose tile is 16 or more and within one warp");
  }
  if constexpr (F::KIND == Kind::decoded) static_assert(F::ROLE == ROLE, "this factor was dequantized for the other side of a product");
  if constexpr (LEAF == Leaf::wgmma && ROLE == 'B') {
    static_assert(!F::PACKED, "wgmma cannot scale its right factor; make it the left one, or share it with the loader 'decode'");
    static_assert(F::KIND == Kind::stage, "wgmma reads its right factor from shared memory, so 'copy' it there first");
  }
  if constexpr (LEAF == Leaf::block_scaled) {
    static_assert(F::PACKED && F::Matrix::SCALE == Scale::ue4m3, "the block_scaled leaf multiplies NVFP4 codes, and no other scheme");
    static_assert(F::Matrix::J_MAJOR == SAME<typename F::J, K>, "the block_scaled leaf needs blocks that run along the contracted axis");
    static_assert(F::KIND == Kind::stage, "the block_scaled leaf reads its factors from shared memory, so 'copy' them there first");
  }
  return true;
}

// A product that the leaf can make, and the 16-bit type at which tensor cores make it.
template <typename I, typename J, typename A, typename B>
struct Product : Contraction<I, J, A, B> {
  using K = typename Contraction<I, J, A, B>::K;
  static_assert(check_factor<'A', I, K, A>() && check_factor<'B', J, K, B>());
  static constexpr unsigned EXACT_IN = A::EXACT_IN & B::EXACT_IN;
  static_assert(!TENSOR_CORES || EXACT_IN, "no 16-bit type holds both factors: MXFP4 and bfloat16 need bfloat16, and the other factor is float16");
  static constexpr Type TYPE = EXACT_IN & bit_of(Type::float16) ? Type::float16 : Type::bfloat16;
};

// Adds the product of two tiles to a thread's sums, a step of the leaf at a time.
template <typename Semiring, Type T, typename Left, typename Right, typename K, typename Value, unsigned SUMS>
__device__ void multiply_tiles(Value (&sums)[SUMS], Left left, Right right, K k_tile) {
  constexpr unsigned M_STEPS = Left::R::LINE_STEPS, N_STEPS = Right::R::LINE_STEPS, K_STEPS = Left::R::K_STEPS;
  constexpr unsigned STEP_SUMS = SUMS / (M_STEPS * N_STEPS);
  if constexpr (LEAF == Leaf::wgmma) pin(sums);
#pragma unroll(TENSOR_CORES || Left::NEEDS_UNROLLING || Right::NEEDS_UNROLLING ? K_STEPS : 1)
  for (unsigned k = 0; k < K_STEPS; ++k) {
    EACH(m, M_STEPS) left.fetch(m, k);
    if constexpr (LEAF == Leaf::wgmma) begin_wgmmas();
    EACH(n, N_STEPS) {
      right.fetch(n, k);
      EACH(m, M_STEPS) {
        auto& sum = reinterpret_cast<Value(&)[STEP_SUMS]>(sums[(m * N_STEPS + n) * STEP_SUMS]);
        const auto& a = left(m, k);
        const auto& b = right(n, k);
        if constexpr (LEAF == Leaf::mma) {
          EACH(half, STEP_SUMS / 4) mma<T>(sum + 4 * half, a.item, b.item[2 * half], b.item[2 * half + 1]);
        } else if constexpr (LEAF == Leaf::cmma) {
          wmma<T, Left::ROW_MAJOR, Right::ROW_MAJOR>(sum, a.item, b.item);
        } else if constexpr (LEAF == Leaf::wgmma) {
          constexpr unsigned ROW_BYTES = Right::R::ROW_BYTES;
          wgmma<T, Right::R::K_MAJOR>(sum, a.item, descriptor<ROW_BYTES>(right.address(n, k), 8 * ROW_BYTES));
        } else if constexpr (LEAF == Leaf::block_scaled) {
          const Vector codes = {{a.item[0], a.item[1], a.item[2], a.item[3]}};
          EACH(half, 2) mma_block_scaled(sum + 4 * half, codes, a.item[4], b.item + 2 * half, b.item[4 + half]);
        } else {
          // Loads give zeros past the edge of k, which only the ordinary product can take for nothing.
          const int to_edge = k_tile.edge - k_tile.at(Left::R::first_k(threadIdx.x, k));
          EACH(v, Left::One::ITEMS) {
            if (Semiring::ZEROS_ARE_IDLE || K::IS_WHOLE || int(v) < to_edge) sum[0] = Semiring::step(sum[0], a.item[v], b.item[v]);
          }
        }
      }
    }
    // Each 16 k are a group, whose left fragments load while the group before it runs.
    if constexpr (LEAF == Leaf::wgmma) commit_wgmmas(), wait_for_wgmmas<(K_STEPS > 1)>();
  }
}

// Brings the sums from where the leaf leaves them to where `Held` says that they are.
template <typename Semiring, typename Value, unsigned SUMS>
__device__ void gather_sums(Value (&sums)[SUMS]) {
  if constexpr (LEAF == Leaf::interleaved) {  // each lane has summed its own run of k
    EACH(v, SUMS) EACH(bit, 5) sums[v] = Semiring::fold(sums[v], __shfl_xor_sync(~0u, sums[v], 16 >> bit));
  } else if constexpr (LEAF == Leaf::cmma) {  // each lane ends with half a row of each step
    EACH(step, SUMS / 8) {
      __syncwarp();
      wmma_store(shared_start() + scratch(), reinterpret_cast<Value(&)[8]>(sums[8 * step]));
      __syncwarp();
      EACH(half, 2) {
        const Vector four = at<Vector>(shared_memory() + scratch() + (threadIdx.x % 32 * 2 + half) * sizeof(Vector));
        EACH(v, 4) sums[8 * step + 4 * half + v] = __uint_as_float(four.word[v]);
      }
    }
  }
}

// The sums that one thread takes at a time, when a window is the output.
template <unsigned ROWS_, unsigned COLUMNS_>
struct Block {
  static constexpr unsigned ROWS = ROWS_, COLUMNS = COLUMNS_;
};

// A window as the output of products. They run in ordinary arithmetic, whatever the kernel's leaf.
template <typename Memory, typename Block, typename Semiring>
struct Accumulating : Memory {
  using I = typename Memory::I;
  using J = typename Memory::J;
  static_assert(!Memory::Matrix::QUANTIZED, "a quantized operand cannot be written");
  static_assert(Block::ROWS && Block::COLUMNS && I::TILE % Block::ROWS == 0 && J::TILE % Block::COLUMNS == 0, "the block must divide the window's tile");

  template <typename A, typename B> __device__ void mm(const A& a, const B& b) const { multiply<false>(a, b); }
  template <typename A, typename B> __device__ void mma(const A& a, const B& b) const { multiply<true>(a, b); }

 private:
  template <typename Line, typename F>
  __device__ static Sum value_at(const F& factor, unsigned line, unsigned k) {
    return SAME<typename F::I, Line> ? factor.value(line, k) : factor.value(k, line);
  }

  template <bool READS, typename A, typename B>
  __device__ void multiply(const A& a, const B& b) const {
    static_assert(KIND_OF<A> < Kind::decoded && KIND_OF<B> < Kind::decoded,
                  "a window's blocks of registers cannot take fragments, which other threads hold; store them in a shared tile first");
    using K = typename Contraction<I, J, A, B>::K;
    static_assert(!A::GATHERED && !B::GATHERED, "a gathered operand needs the mma leaf, or a 'copy' to shared memory first");
    constexpr unsigned ROWS = Block::ROWS, COLUMNS = Block::COLUMNS, ACROSS = J::TILE / COLUMNS;
    const K k_tile = tile_along<K>(a);
    for (unsigned block = threadIdx.x; block < I::TILE / ROWS * ACROSS; block += THREADS) {
      const unsigned top = block / ACROSS * ROWS, left = block % ACROSS * COLUMNS;
      Sum sums[ROWS][COLUMNS], row[ROWS];
      EACH(r, ROWS) EACH(c, COLUMNS) sums[r][c] = READS ? this->value(top + r, left + c) : Semiring::identity();
#pragma unroll 1
      for (unsigned k = 0; k < K::TILE && k_tile.has(k); ++k) {
        EACH(r, ROWS) row[r] = value_at<I>(a, top + r, k);
        EACH(c, COLUMNS) {
          const Sum column = value_at<J>(b, left + c, k);
          EACH(r, ROWS) sums[r][c] = Semiring::step(sums[r][c], row[r], column);
        }
      }
      EACH(r, ROWS) EACH(c, COLUMNS) {
        this->write(top + r, left + c, [&](char* target) { store_float<Memory::TYPE>(target, sums[r][c]); });
      }
    }
  }
};

template <typename Memory, typename Block, typename Semiring>
__device__ Accumulating<Memory, Block, Semiring> accumulate_in(const Memory& window, Block, Semiring) {
  return {window};
}
