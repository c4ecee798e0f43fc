// Which work is this block's. Every warp of many_rows.cu finds it by itself, in the same order.

constexpr unsigned WARPGROUP = 128, CONSUMER_WARPS = 8;

// Some steps of one tile, which multiplies a slice of x by a group of lines of one expert.
struct Job {
  Piece piece;          // what the scheduler dealt to the whole cluster
  unsigned begin, end;  // this block's steps of it, which may be none
  unsigned slice, rows, group, expert;

  // An octet is 8 rows. This many are multiplied, and the others' sums are never touched.
  __device__ unsigned octets() const { return max((rows + 7) / 8, NARROWEST / 8); }
};

// What routing has left for a grouped product. grouped/passes.py describes these tables.
struct Routing {
  const unsigned* sorted;
  const uint2* experts_and_rows;
  const unsigned* slices;
};

struct Work {
  Routing routing;
  unsigned m, slice_rows, slices, turn = 0;
  Schedule<CLUSTER_STEPS, CLUSTER> schedule;  // one of its steps is a step for each block

  // A dense product has the fewest slices that ROWS allows, and all but the last have `slice_rows`.
  __device__ Work(Routing routing, unsigned m, unsigned slice_rows, unsigned ways)
      : routing(routing), m(m), slice_rows(slice_rows), slices(GROUPED ? *routing.slices : (m + ROWS - 1) / ROWS),
        schedule{slices * GROUPS, ways} {}

  __device__ bool next(Job& job) {
    schedule.tiles = opaque(schedule.tiles);  // or all that follows from it would be kept in registers
    if (!schedule.find(turn++, job.piece)) return false;
    const auto [tile, begin, end] = job.piece;
    job.begin = min(begin * CLUSTER + blockIdx.x % CLUSTER * (end - begin), STEPS);
    job.end = min(job.begin + end - begin, STEPS);

    // Tiles are numbered across a band of slices first, so that those which run together find each
    // other's weights in the cache.
    const unsigned first = tile / (BAND * GROUPS) * BAND, band = min(slices - first, BAND);
    job.slice = first + tile % (BAND * GROUPS) % band;
    job.group = tile % (BAND * GROUPS) / band;
    const uint2 slice = GROUPED ? routing.experts_and_rows[job.slice] : uint2{0, min(m - job.slice * slice_rows, slice_rows)};
    job.expert = slice.x, job.rows = slice.y;
    return true;
  }

  // The row of x and of y that is a job's row `i`.
  __device__ unsigned row(const Job& job, unsigned i) const {
    return GROUPED ? routing.sorted[(long long)job.slice * ROWS + i] : job.slice * slice_rows + i;
  }
};
