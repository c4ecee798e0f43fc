// Tensors, and their tiles in global memory. M is the generated struct that describes one tensor.

// An element of a tensor. `outer` has its batch coordinates, and then those along axes whose tile is 1.
struct Point {
  unsigned outer[MAX_OUTER_AXES], i, j;
  const long long* sizes;  // the kernel's strides and counts of rows that are not compiled in
};

// Which thread accesses which values of a tile that is stored as `Stored`, in the role of the left
// factor 'A' or the right factor 'B' over (line, k), or of the sums 'C'. A thread accesses VALUES at
// once, which serve LINES x DEPTH steps of the leaf, in runs of WIDTH.
//   i(thread, line, k, v), j(...)      where value v lies in the tile
//   item(...), scale_item(...)         where it and its scale lie in a stage
//   source(r)                          which of those values belongs in register r
template <typename Stored, char ROLE, typename Line, typename K>
struct Access {
  static constexpr bool EXISTS = false;
};

template <unsigned COUNT, unsigned BITS> using Items = Run<(COUNT * BITS + 7) / 8>;

__device__ Vector ZEROS;  // what a load past an edge reads

// A tensor scale, as what multiplies and what divides. The compiler drops the one that is 1.
struct Scaling {
  float times = 1, over = 1;
  __device__ Sum operator()(Sum sum) const { return sum * times / over; }
};

// What windows of global and of shared memory have in common. `Memory` is the one or the other.
template <typename Memory>
struct InMemory {
  __device__ const Memory& self() const { return static_cast<const Memory&>(*this); }

  template <typename T>
  __device__ auto value_in(const T& tile, unsigned v) const {
    return self().value(tile.template place<typename Memory::I>(v), tile.template place<typename Memory::J>(v));
  }

  // Rounds each value of a tile once, and writes it. With `Semiring`, folds it into what is there.
  template <typename Semiring = void, typename T>
  __device__ void store(const T& tile) const {
    using I = typename T::I;
    using J = typename T::J;
    static_assert(!Memory::Matrix::QUANTIZED, "a quantized operand cannot be written");
    static_assert(HAS_AXIS<Memory, I> && SAME<OtherAxis<Memory, I>, J>, "a store needs a window over the axes of its values");
    using R = Access<typename Memory::Stored, 'C', I, J>;
    using Floats = Items<R::WIDTH, Memory::BITS>;
    mark_in_use<R>();
    Sum ordered[R::VALUES];
    EACH(v, R::VALUES) ordered[R::source(v)] = tile.value[v];
    if (threadIdx.x & T::H::COPIES) return;
    EACH(run, R::VALUES / R::WIDTH) {
      self().template write_run<R>(run * R::WIDTH, [&](Floats& target) {
        const Floats before = SAME<Semiring, void> ? Floats{} : target;
        Floats after = {};
        EACH(v, R::WIDTH) {
          Sum sum = ordered[run * R::WIDTH + v];
          if constexpr (!SAME<Semiring, void>) sum = Semiring::fold(sum, get_float<Memory::TYPE>(before, v));
          put_float<Memory::TYPE>(after, v, sum);
        }
        target = after;
      });
    }
  }

  template <typename X>
  __device__ void assign(const X& x) const {
    if constexpr (KIND_OF<X> == Kind::sums) {
      store(as_values(x));
    } else {  // through registers, with the axes in an order that the leaf has sums for
      using I = Either<Held<typename Memory::I, typename Memory::J>::EXISTS, typename Memory::I, typename Memory::J>;
      using J = OtherAxis<Memory, I>;
      Values<I, J> tile(tile_along<I>(self()), tile_along<J>(self()), 0);
      tile.update([](Sum, Sum given) { return given; }, x);
      store(tile);
    }
  }

  // Folds sums into the window, under their semiring.
  template <typename S>
  __device__ void accumulate(const S& sums) const {
    store<typename S::Semiring>(sums.final_values());
  }

  // Makes this window the output of products, of which each thread takes a `Block` at a time.
  template <typename Block, typename Semiring = SumProduct>
  __device__ auto accumulating(Block block, Semiring semiring = {}) const {
    return accumulate_in(self(), block, semiring);
  }

  template <typename... Any>
  __device__ void mm(const Any&...) const {
    static_assert(!sizeof(Memory), "a window takes a product only after 'accumulating(block, semiring)'");
  }
  template <typename... Any>
  __device__ void mma(const Any&...) const { mm(); }
  __device__ void reset() const {
    static_assert(!sizeof(Memory), "'reset' is for Sums in registers; in memory, 'mm' starts afresh");
  }
  template <typename X>
  __device__ X dequantized(const X& x) const {
    static_assert(!sizeof(Memory), "'dequantized' is for Sums in registers, and this is memory");
    return x;
  }
};

struct SameRow {
  __device__ int operator()(int row) const { return row; }
};

// One tile of a tensor in global memory. Loads give zero past an edge, and stores skip it.
template <typename M, typename Gather = SameRow>
struct Window : InMemory<Window<M, Gather>> {
  using Matrix = M;
  using Stored = M;
  using I = typename M::I;
  using J = typename M::J;
  static constexpr Kind KIND = Kind::window;
  static constexpr Type TYPE = M::TYPE;
  static constexpr unsigned BITS = M::BITS, EXACT_IN = M::EXACT_IN;
  static constexpr bool PACKED = M::QUANTIZED, GATHERED = M::GATHERED;
  // On tensor cores the tensor scale waits for the sums, since 16 bits would round it.
  static constexpr bool OWES_SCALE = TENSOR_CORES && M::HAS_TENSOR_SCALE;

  Reader<M> buffers;
  const void* map;  // the tensor map, if TMA copies this tensor
  Point first;
  bool exists;  // false if a coordinate in `first` lies past its edge
  I i;
  J j;
  Gather gather;

  template <typename X>
  __device__ void operator=(const X& x) const { this->assign(x); }
  __device__ void operator=(const Window& x) const { this->assign(x); }

  // The window whose row r is the tensor's row `f(r)`. A row that the tensor lacks lies past its edge.
  template <typename F>
  __device__ auto gathered(F f) const {
    static_assert(GATHERED || !sizeof(F), "put the axis to gather along in brackets, as in operands=dict(x='[M] K')");
    return Window<M, F>{{}, buffers, map, first, exists, i, j, f};
  }

  __device__ const Window& origin() const { return *this; }
  __device__ bool inside(const Point& p) const { return exists & (GATHERED ? p.i < M::rows(p) : i.holds(p.i)) & j.holds(p.j); }
  __device__ Point point(unsigned row, unsigned column) const {
    Point p = first;
    p.i = i.at(row), p.j = j.at(column);
    if constexpr (GATHERED) p.i = i.holds(p.i) ? gather(int(p.i)) : -1;
    return p;
  }

  __device__ Sum value(unsigned row, unsigned column) const {
    const Point p = point(row, column);
    return inside(p) ? buffers.read(p) : 0;
  }

  template <typename F>
  __device__ void write(unsigned row, unsigned column, F f) const {
    const Point p = point(row, column);
    if (inside(p)) f(const_cast<char*>(address_of<M>(buffers.values, p)));
  }

  // The tensor scale of an element's line. Past an edge, that of some line that exists.
  __device__ Scaling scaling(unsigned row, unsigned column) const {
    if constexpr (!M::HAS_TENSOR_SCALE) return {};
    Point p = point(row, column);
    p.i = min(p.i, (GATHERED ? M::rows(p) : i.edge) - 1), p.j = min(p.j, j.edge - 1);
    EACH(d, MAX_OUTER_AXES) if (!exists && d >= M::BATCH_AXES) p.outer[d] = 0;
    const float factor = __ldg(reinterpret_cast<const float*>(buffers.tensor_scale) + M::tensor_scale_at(p));
    return M::DIVIDES ? Scaling{1, factor} : Scaling{factor, 1};
  }

  // The run that starts at value `v` of an access, and the scale of any of its values.
  template <typename R>
  __device__ auto load_run(unsigned line, unsigned k, unsigned v) const {
    const char* from = find<BITS, M::values_at, R>(buffers.values, line, k, v);
    const bool is_inside = inside(point_of<R>(line, k, v));
    // Floats are always loaded from somewhere, which lets the compiler share them between two products.
    Items<R::WIDTH, BITS> items = {};
    if (is_inside || !PACKED) items = at<decltype(items)>(is_inside ? from : reinterpret_cast<const char*>(&ZEROS));
    if constexpr (R::WIDTH * BITS < 8) items.word[0] >>= 4 * (M::values_at(point_of<R>(line, k, v)) & 1);
    return items;
  }

  template <typename R>
  __device__ unsigned scale_bits(unsigned line, unsigned k, unsigned v) const {
    const char* from = find<M::SCALE == Scale::f32 ? 32 : 8, M::scales_at, R>(buffers.scales, line, k, v);
    return inside(point_of<R>(line, k, v / R::WIDTH * R::WIDTH)) ? load_scale_bits<M::SCALE>(from, 0) : 0;
  }

  template <typename R>
  __device__ float load_scale(unsigned line, unsigned k, unsigned v) const {
    const Point p = point_of<R>(line, k, v);
    const float scale = scale_value<M::SCALE>(scale_bits<R>(line, k, v));
    return TENSOR_CORES || !inside(p) ? scale : with_tensor_scale<M>(scale, buffers.tensor_scale, p);
  }

  template <typename R, typename F>
  __device__ void write_run(unsigned v, F f) const {
    write(R::i(threadIdx.x, 0, 0, v), R::j(threadIdx.x, 0, 0, v), [&](char* to) { f(at<Items<R::WIDTH, BITS>>(to)); });
  }

 private:
  template <typename R>
  __device__ Point point_of(unsigned line, unsigned k, unsigned v) const {
    return point(R::i(threadIdx.x, line, k, v), R::j(threadIdx.x, line, k, v));
  }

  // The address of a value in one of the buffers. Where the stored layout NESTS in the tile, that is
  // the sum of the thread's, the tile's and the value's offsets, and a loop changes only the tile's.
  template <unsigned ITEM_BITS, long long (*OFFSET)(const Point&), typename R>
  __device__ const char* find(const char* buffer, unsigned line, unsigned k, unsigned v) const {
    const auto bytes = [](const Point& p) { return ITEM_BITS < 8 ? OFFSET(p) >> 1 : OFFSET(p) * (ITEM_BITS / 8); };
    if constexpr (!M::NESTS || GATHERED || ITEM_BITS * R::WIDTH < 8) {
      return buffer + bytes(point_of<R>(line, k, v));
    } else {
      const Point of_thread = {{}, R::i(threadIdx.x, 0, 0, 0), R::j(threadIdx.x, 0, 0, 0), first.sizes};
      const Point of_value = {{}, R::i(0, line, k, v), R::j(0, line, k, v), first.sizes};
      return buffer + bytes(of_thread) + bytes(point(0, 0)) + bytes(of_value);
    }
  }
};

template <typename... Types> struct List {};

// An operand. Call it with a tile of each of its axes, as in `x(m, k)`, for a window.
template <typename M, typename... Axes>
struct Tensor {
  using Matrix = M;
  Window<M> whole;

  // Under TMA, `values` may be the tensor map if nothing else reads the tensor.
  __device__ Tensor(const void* values, const char* scales, const char* tensor_scale, Point batch, const void* map = nullptr)
      : whole{{}, {static_cast<const char*>(values), scales, tensor_scale}, map ? map : values, batch, true,
              typename M::I(), typename M::J(), {}} {}

  template <typename... Given>
  __device__ Window<M> operator()(Given... tiles) const {
    static_assert(SAME<List<Given...>, List<Axes...>>, "a tensor takes one tile of each of its axes, in the order that 'operands' lists them");
    Window<M> window = whole;
    unsigned outer = M::BATCH_AXES;
    (move_to(window, tiles, outer), ...);
    return window;
  }

  __device__ auto my_tile() const { static_assert(!sizeof(M), "'my_tile' belongs to the operand that 'out' names"); }

 private:
  template <typename A>
  __device__ static void move_to(Window<M>& window, A tile, unsigned& outer) {
    if constexpr (SAME<A, typename M::I>) window.i = tile;
    else if constexpr (SAME<A, typename M::J>) window.j = tile;
    else window.first.outer[outer++] = tile.number, window.exists &= tile.exists();
  }
};
