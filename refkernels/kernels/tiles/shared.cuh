// Tiles in shared memory. A stage is a buffer with one tile of each shared operand.

// How the tiles of the tensor M reach a stage and lie there. This describes the stream of its values,
// and `Scales` that of the scales of codes that stay packed. In each of TURNS turns a thread moves the
// WIDTH values from `i(turn, thread)` and `j(turn, thread)` of the tile to item `to(turn, thread)`.
// Under TMA one thread moves a whole box in each turn.
template <typename M>
struct Streamed {
  static constexpr bool EXISTS = false;
};

enum class Move { copy, async_copy, tma, decode, scale, scale_byte };

// The byte of shared memory that holds an item of the stream S, in the stage at the byte `start`.
template <typename S>
__device__ unsigned byte_of(unsigned start, unsigned item) {
  return start + S::START + (S::BITS < 8 ? item / 2 : item * (S::BITS / 8));
}

// TMA and wgmma reach shared memory by a path of their own, which `__syncthreads` alone does not order.
__device__ void fence_shared() {
  if constexpr (ASYNC_PROXY) publish_to_async_proxy();
}

// The block's barrier between writing shared tiles and reading them, and between reading and writing.
__device__ void sync_shared() { fence_shared(), __syncthreads(); }

// One tile of a tensor, in stage number `slot`.
template <typename M>
struct Stage : InMemory<Stage<M>> {
  using Matrix = M;
  using Stored = Streamed<M>;
  using S = Stored;
  using I = typename M::I;
  using J = typename M::J;
  static_assert(S::EXISTS, "this operand has no shared tiles; name it in the TileKernel's 'shared'");
  static constexpr Kind KIND = Kind::stage;
  static constexpr Type TYPE = S::TYPE;
  static constexpr unsigned BITS = S::BITS, EXACT_IN = S::EXACT_IN;
  static constexpr bool PACKED = BITS < 16, GATHERED = false, OWES_SCALE = S::OWES_SCALE;

  Window<M> window;  // the same tile in global memory
  I i;
  J j;
  unsigned slot, start, address;  // the stage's first byte, as an offset and as a shared address
  unsigned* parities;  // for each stage, that of its mbarrier's current phase

  __device__ Stage(const Window<M>& window, unsigned slot, unsigned* parities = nullptr)
      : window(window), i(window.i), j(window.j), slot(slot % S::STAGES), start(this->slot * S::STAGE_BYTES),
        address(shared_start() + start), parities(parities) {}

  template <typename X>
  __device__ void operator=(const X& x) const { this->assign(x); }
  __device__ void operator=(const Stage& x) const { this->assign(x); }

  // The same tile in a stage of your choice.
  __device__ Stage in_stage(unsigned number) const { return {window, number, parities}; }

  // Waits until an asynchronous `copy` into this tile has landed. Every thread waits once for each copy.
  __device__ void wait() const {
    if constexpr (S::IS_ASYNC) {
      if (is_past_the_end()) return;
      wait_for_phase(mbarrier(), *parities >> slot & 1);
      *parities ^= 1 << slot;
    }
  }

  __device__ const Window<M>& origin() const { return window; }
  __device__ unsigned mbarrier() const { return shared_start() + S::MBARRIERS + slot * 8; }
  __device__ bool is_past_the_end() const { return !i.exists() || !j.exists(); }

  __device__ Sum value(unsigned row, unsigned column) const {
    const unsigned item = S::at(row, column);
    Sum stored;
    if constexpr (PACKED) stored = multiply_floats(code_value<M::CODE>(items<1>(item).word[0]), scale(S::Scales::at(row, column)));
    else stored = get_float<TYPE>(items<1>(item), 0);
    return OWES_SCALE ? window.scaling(row, column)(stored) : stored;
  }

  template <typename F>
  __device__ void write(unsigned row, unsigned column, F f) const {
    f(shared_memory() + byte_of<S>(start, S::at(row, column)));
  }

  template <typename R>
  __device__ auto load_run(unsigned line, unsigned k, unsigned v) const {
    return items<R::WIDTH>(R::item(threadIdx.x, line, k, v));
  }
  template <typename R>
  __device__ float load_scale(unsigned line, unsigned k, unsigned v) const {
    return scale(R::scale_item(threadIdx.x, line, k, v));
  }

  template <typename R>
  __device__ unsigned scale_bits(unsigned line, unsigned k, unsigned v) const {
    return at<unsigned char>(shared_memory() + byte_of<typename S::Scales>(start, R::scale_item(threadIdx.x, line, k, v)));
  }

  template <typename R, typename F>
  __device__ void write_run(unsigned v, F f) const {
    f(at<Items<R::WIDTH, BITS>>(shared_memory() + byte_of<S>(start, R::item(threadIdx.x, 0, 0, v))));
  }

  // COUNT items from this one on, the first in the lowest bits.
  template <unsigned COUNT>
  __device__ auto items(unsigned item) const {
    auto run = at<Items<COUNT, BITS>>(shared_memory() + byte_of<S>(start, 0) + (BITS < 8 ? item / 2 : item * (BITS / 8)));
    if constexpr (COUNT * BITS < 8) run.word[0] >>= 4 * (item % 2);
    return run;
  }

 private:
  __device__ float scale(unsigned item) const {
    const char* from = shared_memory() + byte_of<typename S::Scales>(start, item);
    return S::Scales::BITS == 8 ? scale_value<M::SCALE>(at<unsigned char>(from)) : at<float>(from);
  }
};

// Moves one stream of a tile into a stage.
template <typename S, typename M>
struct StreamLoader {
  static constexpr unsigned BYTES = (S::WIDTH * S::BITS + 7) / 8, HELD = S::IS_ASYNC ? 1 : S::TURNS;

  Run<S::IS_ASYNC ? 1 : BYTES> run[HELD];
  unsigned codes[HELD], scale_bits[HELD];

  // Asks for the tile, and uses none of it yet. What lies past an edge becomes zero.
  template <typename From>
  __device__ void start(const Stage<M>& to, const From& from) {
    if (is_idle()) return;
    if constexpr (S::MOVE == Move::tma) arrive_expecting(to.mbarrier(), S::TURNS * BYTES);
#pragma unroll(!S::IS_ASYNC || S::TURNS <= 16 ? S::TURNS : 4)
    for (unsigned turn = 0; turn < S::TURNS; ++turn) {
      Point p = point(from, turn);
      const bool inside = from.inside(p);
      const char* address = from.buffers.values + (M::values_at(p) * M::BITS >> 3);
      if constexpr (S::MOVE == Move::tma) {
        if (!from.exists && !M::QUANTIZED) p.i = from.i.count() * M::I::TILE;  // a map has no dim of extent 1 to overstep
        load_box(shared_start() + target(to, turn), *static_cast<const TensorMap*>(from.map), S::corner(p), to.mbarrier());
      } else if constexpr (S::MOVE == Move::async_copy) {
        const unsigned to_edge = M::J_MAJOR ? from.j.edge - p.j : from.i.edge - p.i;
        const unsigned count = S::ROWS_ARE_RAGGED ? min(to_edge, S::WIDTH) : S::WIDTH;
        start_vector_copy(shared_start() + target(to, turn), address, inside ? (count * S::BITS + 7) / 8 : 0);
      } else if constexpr (S::MOVE == Move::copy) {
        run[turn] = inside ? at<Run<BYTES>>(address) : Run<BYTES>{};
      } else {
        scale_bits[turn] = inside ? load_scale_bits<M::SCALE>(from.buffers.scales, M::scales_at(p)) : 0;
        if constexpr (S::MOVE == Move::decode) {
          codes[turn] = inside ? load_codes<S::WIDTH, M::BITS>(from.buffers.values, M::values_at(p)) : 0;
        }
      }
    }
  }

  // Stores what came through registers.
  template <typename From>
  __device__ void finish(const Stage<M>& to, const From& from) {
    if constexpr (!S::IS_ASYNC) {
      if (is_idle()) return;
      EACH(turn, HELD) {
        if constexpr (S::MOVE == Move::scale_byte) run[turn].word[0] = scale_bits[turn];
        if constexpr (S::MOVE == Move::scale) run[turn].word[0] = __float_as_uint(scale(from, turn));
        if constexpr (S::MOVE == Move::decode) {
          run[turn] = decode_run<M::CODE, S::TYPE, S::WIDTH, TENSOR_CORES>(codes[turn], scale(from, turn));
        }
        at<Run<BYTES>>(shared_memory() + target(to, turn)) = run[turn];
      }
    }
  }

 private:
  __device__ static bool is_idle() { return S::MOVERS < THREADS && threadIdx.x >= S::MOVERS; }
  __device__ static unsigned target(const Stage<M>& to, unsigned turn) { return byte_of<S>(to.start, S::to(turn, threadIdx.x)); }

  template <typename From>
  __device__ static Point point(const From& from, unsigned turn) {
    return from.point(S::i(turn, threadIdx.x), S::j(turn, threadIdx.x));
  }

  template <typename From>
  __device__ float scale(const From& from, unsigned turn) const {
    const Point p = point(from, turn);
    const float block = scale_value<M::SCALE>(scale_bits[turn]);
    return TENSOR_CORES || !from.inside(p) ? block : with_tensor_scale<M>(block, from.buffers.tensor_scale, p);
  }
};

// A copy into a stage in two halves, so that other work can hide the wait for global memory.
template <typename M>
struct Loader {
  StreamLoader<Streamed<M>, M> values;
  StreamLoader<typename Streamed<M>::Scales, M> scales;

  template <typename From>
  __device__ void start(const Stage<M>& to, const From& from) {
    values.start(to, from);
    if constexpr (Stage<M>::PACKED) scales.start(to, from);
  }
  template <typename From>
  __device__ void finish(const Stage<M>& to, const From& from) {
    values.finish(to, from);
    if constexpr (Stage<M>::PACKED) scales.finish(to, from);
  }
};

// The whole block copies a tile between a window and a stage. A tile past the end is left out.
template <typename To, typename From, Kind = To::KIND, Kind = From::KIND>
__device__ void copy(const To& to, const From& from) {
  using M = typename To::Matrix;
  using S = Streamed<M>;
  constexpr bool LOADS = To::KIND == Kind::stage && From::KIND == Kind::window;
  static_assert((LOADS || (To::KIND == Kind::window && From::KIND == Kind::stage)) && SAME<M, typename From::Matrix>,
                "'copy' goes between a window and a shared tile of the same operand");
  if constexpr (LOADS) {
    static_assert(!(From::GATHERED && To::OWES_SCALE && M::SCALE_VARIES_WITH_I), "a gathered copy needs one tensor scale for all rows");
    if constexpr (To::OWES_SCALE) {  // a product takes the tensor scale of the tile that the stage is named for
      const bool same_scale = !from.exists || M::tensor_scale_at(to.window.point(0, 0)) == M::tensor_scale_at(from.point(0, 0));
      assert(same_scale && "name a shared tile as the window that is copied to it, and choose its stage by 'in_stage'");
    }
    if (to.is_past_the_end()) return;
    Loader<M> loader;
    loader.start(to, from), loader.finish(to, from);
    if constexpr (S::MOVE == Move::async_copy) arrive_after_copies(to.mbarrier());
  } else {
    static_assert(S::MOVE == Move::copy && !M::QUANTIZED, "only floats under the loader sync_cyclic can be copied back");
    if (threadIdx.x >= S::MOVERS) return;
    EACH(turn, S::TURNS) {
      to.write(S::i(turn, threadIdx.x), S::j(turn, threadIdx.x), [&](char* target) {
        at<Items<S::WIDTH, S::BITS>>(target) = from.template items<S::WIDTH>(S::to(turn, threadIdx.x));
      });
    }
  }
}

// An operand's ring of shared tiles. All threads make it together, once. `xs(m, k)` is where `x(m, k)`
// is kept: tiles that follow one another along the axes that the output lacks take the stages in turn.
template <typename T>
struct Shared {
  using M = typename T::Matrix;
  using S = typename Stage<M>::S;
  T tensor;
  mutable unsigned parities = 0;

  __device__ explicit Shared(const T& tensor) : tensor(tensor) {
    if constexpr (S::IS_ASYNC) {
      if (threadIdx.x < S::STAGES) init_mbarrier(Stage<M>(tensor.whole, threadIdx.x).mbarrier(), S::ARRIVALS), publish_mbarriers();
      __syncthreads();
    }
  }

  template <typename... Axes>
  __device__ Stage<M> operator()(Axes... tiles) const {
    unsigned step = 0;
    ((step = Axes::IN_OUTPUT ? step : step * tiles.count() + tiles.number), ...);
    return {tensor(tiles...), step, &parities};
  }
};
