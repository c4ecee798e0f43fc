// Loads a factor as the leaf takes it. A fragment is a thread's share of one step of the leaf.

// A factor's EXACT_IN is the set of 16-bit types that hold its values unrounded, with a bit for each.
__device__ constexpr unsigned bit_of(Type type) { return 1 << int(type); }

// What a factor that is not read from a tensor says of itself. Either 16-bit type will do for it.
struct NotStored {
  using Matrix = NotStored;
  using Stored = NotStored;
  static constexpr unsigned EXACT_IN = bit_of(Type::float16) | bit_of(Type::bfloat16), ID = 0, INDEXED = 0;
  static constexpr unsigned long long AXES = 0;
  static constexpr bool PACKED = false, GATHERED = false, OWES_SCALE = false;
  static constexpr bool SCALE_VARIES_WITH_I = false, SCALE_VARIES_WITH_J = false, SCALE_VARIES_WITH_INDEX = false;
  static constexpr Scale SCALE = Scale::f32;
};

// A tile whose value at the coordinates (a, b) is `f(a, b)`.
template <typename I_, typename J_, typename F>
struct Computed : NotStored {
  using I = I_;
  using J = J_;
  static constexpr Kind KIND = Kind::computed;
  I i;
  J j;
  F f;

  __device__ Sum value(unsigned row, unsigned column) const {
    return i.has(row) & j.has(column) ? Sum(f(int(i.at(row)), int(j.at(column)))) : 0;
  }
  template <typename T>
  __device__ auto value_in(const T& tile, unsigned v) const {
    return value(tile.template place<I>(v), tile.template place<J>(v));
  }
};

template <typename I, typename J, typename F>
__device__ Computed<I, J, F> computed(I i, J j, F f) { return {{}, i, j, f}; }

// Floats, or words with the bits that a tensor core takes. The block-scaled leaf has scales after its codes.
template <unsigned VALUES>
struct Fragment {
  static constexpr unsigned ITEMS = LEAF == Leaf::cmma ? 8 : LEAF == Leaf::block_scaled ? 6 : TENSOR_CORES ? (VALUES + 1) / 2 : VALUES;
  Either<TENSOR_CORES, unsigned, Sum> item[ITEMS];
};

// wmma takes and gives values only through memory, so each warp has a 16 x 16 tile there.
__device__ unsigned scratch() { return SCRATCH + threadIdx.x / 32 * 16 * 16 * sizeof(float); }

// The values of an access R as floats, in the order in which they are stored.
template <typename R, typename Source>
__device__ void load_floats(const Source& from, unsigned line, unsigned k, Sum (&values)[R::VALUES]) {
  if constexpr (Source::KIND == Kind::sums) {
    EACH(v, R::VALUES) {
      const unsigned held = (line * R::K_STEPS + k) * R::VALUES + v;
      values[v] = from.inside(held) ? from.value[held] : 0;
    }
  } else if constexpr (Source::KIND == Kind::computed) {
    EACH(v, R::VALUES) {
      const unsigned along_line = R::i(threadIdx.x, line, k, v), along_k = R::j(threadIdx.x, line, k, v);
      values[v] = SAME<typename Source::I, typename R::Line> ? from.value(along_line, along_k) : from.value(along_k, along_line);
    }
  } else {
    EACH(run, R::VALUES / R::WIDTH) {
      const auto items = from.template load_run<R>(line, k, run * R::WIDTH);
      float scale;
      EACH(w, R::WIDTH) {
        const unsigned v = run * R::WIDTH + w, bit = w * Source::BITS;
        if constexpr (Source::PACKED) {
          if (w % 16 == 0) scale = from.template load_scale<R>(line, k, v);
          values[v] = multiply_floats(code_value<Source::Matrix::CODE>(items.word[bit / 32] >> bit % 32), scale);
        } else {
          values[v] = get_float<Source::TYPE>(items, w);
        }
      }
    }
  }
}

// The same as pairs of 16-bit floats, where a run is whole words of e2m1 codes. NVFP4's values
// come out too small by DECODE_FACTOR, which the sums make up for with the tensor scale. See nvfp4.cuh.
template <typename R, Type T, typename Source>
__device__ void decode_words(const Source& from, unsigned line, unsigned k, unsigned (&pairs)[R::VALUES / 2]) {
  constexpr Scale S = Source::Matrix::SCALE;
  EACH(run, R::VALUES / R::WIDTH) {
    const unsigned v = run * R::WIDTH;
    const auto codes = from.template load_run<R>(line, k, v);
    unsigned bytes = from.template scale_bits<R>(line, k, v), factor[2];
    if (S == Scale::ue4m3 && R::WIDTH > 16) bytes |= from.template scale_bits<R>(line, k, v + 16) << 8;
    decode_scales<T, S>(bytes, factor);
    EACH(word, R::WIDTH / 8) {
      decode_word<T, S == Scale::ue8m0>(codes.word[word], factor[word / 2], reinterpret_cast<unsigned(&)[4]>(pairs[v / 2 + 4 * word]));
    }
  }
}

// The values of an access as pairs of 16-bit floats, in the order of the leaf's registers.
template <typename R, Type T, typename Source>
__device__ void load_halves(const Source& from, unsigned line, unsigned k, unsigned (&pairs)[R::VALUES / 2]) {
  constexpr bool IN_MEMORY = Source::KIND == Kind::window || Source::KIND == Kind::stage;
  if constexpr (R::DECODES_WORDS || (IN_MEMORY && !Source::PACKED)) {
    unsigned stored[R::VALUES / 2] = {};
    if constexpr (R::DECODES_WORDS) {
      decode_words<R, T>(from, line, k, stored);
    } else {
      EACH(run, R::VALUES / R::WIDTH) {
        const auto items = from.template load_run<R>(line, k, run * R::WIDTH);
        EACH(w, (R::WIDTH + 1) / 2) stored[run * R::WIDTH / 2 + w] |= unsigned(items.word[w]) << run * R::WIDTH % 2 * 16;
      }
    }
    EACH(w, R::VALUES / 2) {
      const unsigned low = R::source(2 * w), high = R::source(2 * w + 1);
      const unsigned halves = (low % 2 ? 0x32 : 0x10) | (high % 2 ? 0x7600 : 0x5400);  // the bytes to take of two words
      pairs[w] = low % 2 == 0 && high == low + 1 ? stored[low / 2] : __byte_perm(stored[low / 2], stored[high / 2], halves);
    }
  } else {
    Sum values[R::VALUES];
    load_floats<R>(from, line, k, values);
    EACH(w, R::VALUES / 2) pairs[w] = round_halves<T>(values[R::source(2 * w)], values[R::source(2 * w + 1)]);
  }
}

// The fragments of the left factor 'A' or the right factor 'B', at the 16-bit type T on tensor cores.
// One access may serve several steps of the leaf, and is made when the first of them is fetched.
template <char ROLE, typename Line, typename K, Type T, typename Source, typename Stored = typename Source::Stored>
struct Fragments {
  using R = Access<Stored, ROLE, Line, K>;
  static_assert(R::EXISTS, "the leaf cannot contract these axes: on tensor cores the contracted tile is 16 or more "
                           "(64 for block_scaled, and 32 for interleaved), and 'warps' must not share it out");
  static constexpr bool IN_REGISTERS = Source::KIND == Kind::sums || Source::KIND == Kind::decoded;
  static constexpr bool NEEDS_UNROLLING = IN_REGISTERS || R::DEPTH > 1;
  static constexpr bool ROW_MAJOR = (R::K_MAJOR || !R::IN_PLACE) == (ROLE == 'A');  // to wmma, B is [k, line]
  static constexpr float SHORTFALL = R::DECODES_WORDS ? DECODE_FACTOR<Source::Matrix::SCALE> : 1;
  using One = Fragment<R::VALUES / (R::LINES * R::DEPTH)>;

  const Source& from;
  One fragment[R::LINE_STEPS][R::DEPTH];

  __device__ explicit Fragments(const Source& from) : from(from) { mark_in_use<R>(); }
  __device__ const One& operator()(unsigned line, unsigned k) const { return fragment[line][k % R::DEPTH]; }

  __device__ void fetch(unsigned line, unsigned k) {
    if constexpr (Source::KIND == Kind::decoded) {
      fragment[line][k % R::DEPTH] = from.fragment[line][k];
    } else if (line % R::LINES == 0 && k % R::DEPTH == 0) {
      Either<TENSOR_CORES, unsigned, Sum> items[R::LINES * R::DEPTH * One::ITEMS];
      load(line / R::LINES, k / R::DEPTH, items);
      EACH(l, R::LINES) EACH(d, R::DEPTH) EACH(v, One::ITEMS) {
        fragment[line + l][d].item[v] = items[(l * R::DEPTH + d) * One::ITEMS + v];
      }
    }
  }

  // The byte of shared memory at which an instruction that reads a stage by itself starts.
  __device__ unsigned address(unsigned line, unsigned k) const {
    return byte_of<Stored>(from.address, R::item(LEAF == Leaf::cmma ? threadIdx.x / 32 * 32 : threadIdx.x, line, k, 0));
  }

 private:
  template <typename Item, unsigned ITEMS>
  __device__ void load(unsigned line, unsigned k, Item (&items)[ITEMS]) const {
    if constexpr (!TENSOR_CORES) {
      Sum values[R::VALUES];
      load_floats<R>(from, line, k, values);
      EACH(v, R::VALUES) items[v] = values[R::source(v)];
    } else if constexpr (R::BY_LDMATRIX) {
      const Vector four = load_matrices<!R::K_MAJOR>(address(line, k));
      EACH(v, 4) items[v] = four.word[v];
      if constexpr (Source::PACKED) {  // A has one word of scales, and B one for each of its two instructions
        EACH(half, ROLE == 'A' ? 1 : 2) {
          const unsigned item = R::scale_item(threadIdx.x, line, k, 4 * half);
          items[4 + half] = at<unsigned>(shared_memory() + byte_of<typename Stored::Scales>(from.start, item));
        }
      }
    } else if constexpr (LEAF == Leaf::cmma) {
      load_opaque(line, k, items);
    } else if constexpr (!R::IN_PLACE) {
      load_halves<R, T>(from, line, k, items);
    }
  }

  template <typename Items>
  __device__ void load_opaque(unsigned line, unsigned k, Items& items) const {
    if constexpr (R::IN_PLACE) {
      wmma_load<T, ROLE == 'A', ROW_MAJOR>(items, address(line, k), Stored::ROW_STRIDE);
    } else {
      Vector halves;
      load_halves<R, T>(from, line, k, halves.word);
      __syncwarp();  // the last fragment has left the scratch tile
      at<Vector>(shared_memory() + scratch() + threadIdx.x % 32 * sizeof(Vector)) = halves;
      __syncwarp();
      wmma_load<T, ROLE == 'A', ROW_MAJOR>(items, shared_start() + scratch(), 16);
    }
  }
};

// A packed factor that has been decoded into registers, to be multiplied many times.
template <char ROLE_, typename Line, typename K, Type T, typename Source>
struct Decoded {
  using Matrix = typename Source::Matrix;
  using Stored = typename Source::Stored;
  using I = typename Source::I;
  using J = typename Source::J;
  using Loaded = Fragments<ROLE_, Line, K, T, Source>;
  static constexpr Kind KIND = Kind::decoded;
  static constexpr char ROLE = ROLE_;
  static constexpr unsigned EXACT_IN = Source::EXACT_IN & bit_of(T);
  static constexpr bool PACKED = false, GATHERED = Source::GATHERED, OWES_SCALE = Source::OWES_SCALE;

  Source source;
  I i;
  J j;
  typename Loaded::One fragment[Loaded::R::LINE_STEPS][Loaded::R::K_STEPS];

  __device__ explicit Decoded(const Source& source) : source(source), i(source.i), j(source.j) {
    Loaded loaded(source);
    EACH(k, Loaded::R::K_STEPS) EACH(line, Loaded::R::LINE_STEPS) loaded.fetch(line, k), fragment[line][k] = loaded(line, k);
  }
  __device__ auto origin() const { return source.origin(); }
};
