// Tiles over named axes. The header is these files, each of which builds on those before it:
//
//   axes.cuh        an axis, whose values are its tiles
//   semirings.cuh   what a sum and a product mean
//   registers.cuh   values in the threads' registers, and `Rows`
//   windows.cuh     tensors, and their tiles in global memory
//   shared.cuh      tiles in shared memory, and `copy`
//   fragments.cuh   loads a factor as the leaf takes it
//   products.cuh    what is refused, and the steps of each leaf
//   sums.cuh        `Sums`
//   arithmetic.cuh  operators and functions, value by value
//
// No index is written here. Python generates a struct for each axis, tensor and layout, and the
// constants LEAF, THREADS, Sum and the like. A `static_assert` is a sentence for the kernel's author.
// Whatever leads to one from a function that returns `auto` must return `auto` too, or the compiler
// checks it later and no longer knows the author's line.

#define EACH(v, count) _Pragma("unroll") for (unsigned v = 0; v < (count); ++v)

#ifndef INFINITY
#define INFINITY __uint_as_float(0x7F800000)
#endif

template <typename A, typename B> constexpr bool SAME = false;
template <typename A> constexpr bool SAME<A, A> = true;

template <bool FIRST, typename A, typename B> struct Choice { using Chosen = A; };
template <typename A, typename B> struct Choice<false, A, B> { using Chosen = B; };
template <bool FIRST, typename A, typename B> using Either = typename Choice<FIRST, A, B>::Chosen;

template <bool HOLDS> struct Condition {};
template <> struct Condition<true> { using Met = int; };
template <bool HOLDS> using OnlyIf = typename Condition<HOLDS>::Met;

// The kinds of tile. Those from `decoded` on lie in registers.
enum class Kind { other, formula, computed, window, stage, decoded, rows, sums };

template <typename T, typename = Kind> constexpr Kind KIND_OF = Kind::other;
template <typename T> constexpr Kind KIND_OF<T, decltype(Kind(T::KIND))> = T::KIND;
template <typename T> constexpr Kind KIND_OF<T&, Kind> = KIND_OF<T>;

constexpr bool TENSOR_CORES = LEAF != Leaf::registers && LEAF != Leaf::interleaved;

// Parameter number INDEX of the running kernel. This is how an axis knows its extent with no
// tensor at hand.
template <unsigned INDEX>
__device__ unsigned extent_argument() {
  unsigned extent;
  asm("ld.param.u32 %0, [" KERNEL_NAME "_param_%1];" : "=r"(extent) : "n"(INDEX));
  return extent;
}

// Naming this variable leaves it in the PTX, from which a TileKernel learns the layouts in use.
template <unsigned ID> __device__ char LAYOUT_IN_USE;

template <typename R>
__device__ void mark_in_use() {
  if constexpr (R::ID > 0) (void)&LAYOUT_IN_USE<R::ID>;
}

// Where a range-based loop over tiles stops.
struct Limit {
  unsigned number;
};

// Consecutive tiles of an axis.
template <typename A>
struct Tiles {
  A first;
  Limit limit;
  __device__ A begin() const { return first; }
  __device__ Limit end() const { return limit; }
};

// A value of an axis is one of its tiles: `K(3)` is the fourth, and `for (K k : K())` walks them all.
template <typename Stated>
struct Axis : Stated {
  using Stated::TILE;
  unsigned number, edge;  // the extent is kept, since the compiler cannot move inline PTX out of a loop

  __device__ explicit Axis(unsigned number = 0) : number(number), edge(Stated::extent()) {}

  __device__ static int extent() { return Stated::extent(); }
  __device__ unsigned count() const { return (edge + TILE - 1) / TILE; }
  __device__ bool exists() const { return number < count(); }

  // The coordinate at a place in this tile, and the first one after the tile.
  __device__ unsigned at(unsigned place) const { return number * TILE + place; }
  __device__ int stop() const { return at(TILE); }

  // Whether a coordinate lies before the edge. An axis IS_WHOLE if it is known to have no edge.
  __device__ bool holds(unsigned coordinate) const { return Stated::IS_WHOLE || coordinate < edge; }
  __device__ bool has(unsigned place) const { return holds(at(place)); }

  // The tiles from this one on that start before a coordinate.
  __device__ Tiles<Axis> before(int coordinate) const {
    return {*this, {min(count(), (max(coordinate, 0) + TILE - 1) / TILE)}};
  }

  __device__ Axis begin() const { return *this; }
  __device__ Limit end() const { return {count()}; }
  __device__ Axis operator*() const { return *this; }
  __device__ void operator++() { ++number; }
  __device__ Axis operator+(unsigned tiles) const {
    Axis later = *this;
    later.number += tiles;
    return later;
  }
  __device__ bool operator!=(Limit end) const { return number < end.number; }
};

struct OneValue {
  static constexpr unsigned ID = 0, TILE = 1;
  static constexpr bool IS_WHOLE = true, IN_OUTPUT = true;
  __device__ static unsigned extent() { return 1; }
};

// The second axis of whatever has only one.
using NoAxis = Axis<OneValue>;

// Whether a tile has the axis A, and its axis that is not A.
template <typename T, typename A> constexpr bool HAS_AXIS = SAME<typename T::I, A> || SAME<typename T::J, A>;
template <typename T, typename A> using OtherAxis = Either<SAME<typename T::I, A>, typename T::J, typename T::I>;

// A tile's own place along the axis A.
template <typename A, typename T>
__device__ A tile_along(const T& tile) {
  if constexpr (SAME<typename T::I, A>) return tile.i;
  else return tile.j;
}
