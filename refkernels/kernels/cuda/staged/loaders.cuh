// Moves slices of an operand into stages, and reads values back. A stream S is a struct that
// layouts.py generates. In each turn a thread moves the S::WIDTH values that start at S::line and
// S::k of the slice, to item S::to of the stage. The loaders differ only in those functions and in
// S::MOVE. Under TMA one thread moves a whole tile in each turn.

__device__ unsigned stage_of(unsigned step) { return step % STAGES * STAGE_BYTES; }

// A phase of it ends when all that a step copies asynchronously has landed.
__device__ unsigned mbarrier_of(unsigned step) { return shared_start() + MBARRIERS + step % STAGES * 8; }

// The byte of shared memory that holds an item of a stream.
template <typename S>
__device__ unsigned byte_of(unsigned stage, unsigned item) {
  return stage + S::START + (S::BITS < 8 ? item / 2 : item * (S::BITS / 8));
}

template <typename S>
struct Loader {
  using M = typename S::Matrix;
  static constexpr unsigned BYTES = (S::WIDTH * S::BITS + 7) / 8;
  static constexpr bool IS_ASYNC = S::MOVE == Move::async_copy || S::MOVE == Move::tma;
  static constexpr unsigned HELD = IS_ASYNC ? 1 : S::TURNS;

  const typename S::Source* source;  // the operand's values, or their tensor map
  const char *scales, *tensor_scale;
  unsigned matrix, first_line, lines;
  Run<IS_ASYNC ? 1 : BYTES> run[HELD];
  unsigned codes[HELD], scale_bits[HELD];

  __device__ static bool idle() { return S::MOVERS < THREADS && threadIdx.x >= S::MOVERS; }
  __device__ bool inside(Element e) const { return e.i < lines && (K % DEPTH == 0 || e.j < K); }
  __device__ Element first(unsigned step, unsigned turn) const {
    return {matrix, first_line + S::line(turn, threadIdx.x), step * DEPTH + S::k(turn, threadIdx.x)};
  }
  __device__ const char* address(Element e) const { return source + (M::values_at(e) * S::BITS >> 3); }
  __device__ static unsigned target(unsigned step, unsigned turn) {
    return byte_of<S>(stage_of(step), S::to(turn, threadIdx.x));
  }

  // Asks for one step's slice, and uses none of it yet. What lies past an edge becomes zero.
  __device__ void start(unsigned step) {
    if (idle()) return;
    if constexpr (S::MOVE == Move::tma) arrive_expecting(mbarrier_of(step), S::TURNS * BYTES);
#pragma unroll(!IS_ASYNC || S::TURNS <= 16 ? S::TURNS : 4)
    for (unsigned turn = 0; turn < S::TURNS; ++turn) {
      const Element e = first(step, turn);
      if constexpr (S::MOVE == Move::tma) {
        load_box(shared_start() + target(step, turn), *source, S::corner(e), mbarrier_of(step));
      } else if constexpr (S::MOVE == Move::async_copy) {
        const unsigned left = S::ROWS_ARE_RAGGED ? min(S::K_MAJOR ? K - e.j : lines - e.i, S::WIDTH) : S::WIDTH;
        start_vector_copy(shared_start() + target(step, turn), address(e), inside(e) ? (left * S::BITS + 7) / 8 : 0);
      } else if constexpr (S::MOVE == Move::copy) {
        run[turn] = inside(e) ? at<Run<BYTES>>(address(e)) : Run<BYTES>{};
      } else {
        scale_bits[turn] = inside(e) ? load_scale_bits<M::SCALE>(scales, M::scales_at(e)) : 0;
        if constexpr (S::MOVE == Move::decode) {
          codes[turn] = inside(e) ? load_codes<S::WIDTH, bits_of(M::CODE)>(source, M::values_at(e)) : 0;
        }
      }
    }
  }

  // Stores what came through registers.
  __device__ void finish(unsigned step) {
    if constexpr (!IS_ASYNC) {
      if (idle()) return;
#pragma unroll
      for (unsigned turn = 0; turn < HELD; ++turn) {
        if constexpr (S::MOVE == Move::scale_byte) run[turn].word[0] = scale_bits[turn];
        if constexpr (S::MOVE == Move::scale) run[turn].word[0] = __float_as_uint(scale(step, turn));
        if constexpr (S::MOVE == Move::decode) {
          run[turn] = decode_run<M::CODE, S::TYPE, S::WIDTH, TENSOR_CORES>(codes[turn], scale(step, turn));
        }
        at<Run<BYTES>>(shared_memory() + target(step, turn)) = run[turn];
      }
    }
  }

  // For tensor cores the tensor scale waits for the sums, since 16 bits would round it.
  __device__ float scale(unsigned step, unsigned turn) const {
    const Element e = first(step, turn);
    const float block = scale_value<M::SCALE>(scale_bits[turn]);
    return TENSOR_CORES || !inside(e) ? block : with_tensor_scale<M>(block, tensor_scale, e);
  }
};

// An operand's values, and its scales if it stays packed in the stage.
template <typename S>
struct Loaders {
  static constexpr bool PACKED = S::BITS < 16;
  Loader<S> values;
  Loader<typename S::Scales> scales;

  __device__ Loaders(const typename S::Source* source, const char* block_scales, const char* tensor_scale,
                     unsigned matrix, unsigned first_line, unsigned lines)
      : values{source, block_scales, tensor_scale, matrix, first_line, lines},
        scales{source, block_scales, tensor_scale, matrix, first_line, lines} {}

  __device__ void start(unsigned step) {
    values.start(step);
    if constexpr (PACKED) scales.start(step);
  }
  __device__ void finish(unsigned step) {
    values.finish(step);
    if constexpr (PACKED) scales.finish(step);
  }
};

// This thread's values of fragment (i, k) of a stage, decoded if they are packed.
template <typename S, typename Value, unsigned COUNT>
__device__ void read_values(unsigned stage, unsigned i, unsigned k, Value (&values)[COUNT]) {
  const char* memory = shared_memory();
#pragma unroll
  for (unsigned piece = 0; piece < COUNT / S::RUN; ++piece) {
    const unsigned item = S::from(threadIdx.x, i, k, piece);
    if constexpr (S::BITS < 16) {
      using Scales = typename S::Scales;
      const unsigned codes = load_codes<S::RUN, S::BITS>(memory + stage + S::START, item);
      const float scale = at<float>(memory + byte_of<Scales>(stage, Scales::from(threadIdx.x, i, k, piece)));
#pragma unroll
      for (unsigned v = 0; v < S::RUN; ++v) {
        values[piece * S::RUN + v] = __fmul_rn(code_value<S::Matrix::CODE>(codes >> S::BITS * v), scale);
      }
    } else {
      const auto run = at<Run<S::RUN * S::BITS / 8>>(memory + byte_of<S>(stage, item));
#pragma unroll
      for (unsigned v = 0; v < S::RUN; ++v) values[piece * S::RUN + v] = get_float<S::TYPE>(run, v);
    }
  }
}

// The same for eight values that a tensor core is to take.
template <typename S>
__device__ Vector read_halves(unsigned stage, unsigned i, unsigned k) {
  float values[8];
  read_values<S>(stage, i, k, values);
  Vector halves = {};
#pragma unroll
  for (unsigned v = 0; v < 8; ++v) put_float<LEAF_TYPE>(halves, v, values[v]);
  return halves;
}
