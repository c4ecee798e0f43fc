// Deals a product's tiles out to persistent workers. A worker is a block, or a cluster of them.
//
// Whole tiles go round in waves. The tiles left over would fill only part of a wave, so their
// (tile, step) pairs are cut into equal runs, one for each worker:
//
//   tile     |      0      |      1      |      2      |
//   worker   |   0   |   1   |   2   |   3   |   4     |
//
// What one worker takes of one tile is a piece. Workers that share a tile leave their sums in
// scratch, and whoever arrives last adds them up in the order of k. So nobody waits for another
// block, and the bits do not depend on who was last. scheduler.py is the same model on the host.

// The steps from `begin` to just before `end`, of which there is at least one.
struct Piece {
  unsigned tile, begin, end;
};

// The counters are zero before a launch, and zero again after it.
struct Scratch {
  char* partials;
  unsigned* counters;
};

// Counts a warp in, and says whether it is the last of `expected`, which sets the counter back to
// zero. The last one may read whatever the others wrote before they arrived.
__device__ bool arrives_last(unsigned* counter, unsigned expected) {
  unsigned earlier = 0;
  __syncwarp();  // one lane releases the writes of all
  if (threadIdx.x % 32 == 0) earlier = count_and_wrap(counter, expected - 1);
  __syncwarp();  // and acquires for all
  return __shfl_sync(~0u, earlier, 0) == expected - 1;
}

// Each tile has STEPS steps. A tile that is left over is shared by up to `ways` workers' worth of
// runs, where 1 <= ways <= STEPS. With `ways` = 1 no tile is shared, and no scratch is touched.
template <unsigned STEPS, unsigned CLUSTER = 1>
struct Schedule {
  unsigned tiles, ways;

  // Gives this worker's piece number `turn`, or false once there are no more:
  //   for (unsigned turn = 0; schedule.find(turn, piece); ++turn)
  // Shared pieces come first, so that adding them up overlaps other workers' loads.
  __device__ bool find(unsigned turn, Piece& piece) const {
    if (worker() < sharers()) {
      const unsigned begin = run_start(worker()), end = run_start(worker() + 1);
      const unsigned tile = begin / STEPS + turn, start = tile * STEPS;
      const unsigned pieces = (end - 1) / STEPS - begin / STEPS + 1;
      if (turn < pieces) {
        piece = {whole_tiles() + tile, max(begin, start) - start, min(end - start, STEPS)};
        return true;
      }
      turn -= pieces;
    }
    piece = {turn * workers() + worker(), 0, STEPS};
    return piece.tile < whole_tiles();
  }

  // Turns a piece's sums into its tile's, and says whether this warp is the one to write them out.
  // Each of a block's WARPS warps calls it by itself, with all its lanes. There is no barrier, so
  // one warp of a block may get true and the next false. Only the first `used` sums count.
  template <unsigned WARPS, unsigned N>
  __device__ bool complete(Piece piece, Scratch scratch, unsigned warp, float (&sums)[N], unsigned used = N) const {
    if (piece.end - piece.begin == STEPS) return true;
    const unsigned tile = piece.tile - whole_tiles(), rank = blockIdx.x % CLUSTER;
    const unsigned first = owner(tile * STEPS), last = owner(tile * STEPS + STEPS - 1);

    // Along the runs either the worker or the tile goes up, so their sum names a piece.
    constexpr unsigned WIDTH = N % 4 == 0 ? 4 : 1;
    using Slot = float[CLUSTER][WARPS][N / WIDTH][32][WIDTH];
    const auto place = [&](unsigned worker, unsigned i) {
      Slot* slots = reinterpret_cast<Slot*>(scratch.partials);
      return slots[worker + tile][rank][warp][i / WIDTH][threadIdx.x % 32];
    };
#pragma unroll
    for (unsigned i = 0; i < N; i += WIDTH) {
      if (i < used) store_past_l1<WIDTH>(place(worker(), i), sums + i);
    }

    unsigned* counter = scratch.counters + (tile * CLUSTER + rank) * WARPS + warp;
    if (!arrives_last(counter, last - first + 1)) return false;

    // Small pieces are loaded several at a time, to wait for the cache less often.
    constexpr unsigned AT_ONCE = N <= 8 ? 8 : N <= 16 ? 4 : N <= 32 ? 2 : 1;
#pragma unroll
    for (float& sum : sums) sum = 0.0f;
#pragma unroll 1
    for (unsigned from = first; from <= last; from += AT_ONCE) {
#pragma unroll
      for (unsigned i = 0; i < N; i += WIDTH) {
#pragma unroll
        for (unsigned next = 0; next < AT_ONCE; ++next) {
          float part[WIDTH] = {};
          if (from + next <= last && i < used) load_past_l1<WIDTH>(part, place(from + next, i));
#pragma unroll
          for (unsigned j = 0; j < WIDTH; ++j) sums[i + j] += part[j];
        }
      }
    }
    return true;
  }

  __device__ static unsigned worker() { return blockIdx.x / CLUSTER; }
  __device__ static unsigned workers() { return gridDim.x / CLUSTER; }
  __device__ unsigned left_over() const { return ways > 1 ? tiles % workers() : 0; }
  __device__ unsigned whole_tiles() const { return tiles - left_over(); }
  __device__ unsigned sharers() const { return min(left_over() * ways, workers()); }

  // The pair at which a worker's run starts, and the worker whose run holds a pair.
  __device__ unsigned run_start(unsigned worker) const {
    return worker * left_over() * STEPS / sharers();
  }
  __device__ unsigned owner(unsigned pair) const {
    return ((pair + 1) * sharers() - 1) / (left_over() * STEPS);
  }
};
