// The producer warpgroup of many_rows.cu, which fills the stages. Its four warps have three jobs,
// and each walks the block's work at its own pace.

constexpr unsigned BOX_WARP = 0, SCALE_WARP = 1, FIRST_X_WARP = 2;
// A stage is full once the boxes' one lane, and every lane of the other jobs, has arrived.
constexpr unsigned FULL_ARRIVALS = 1 + 32 + (ARRANGED ? 0 : 64);

#if ARRANGED
using X = const TensorMap&;
#define X_PARAMETER const __grid_constant__ TensorMap
#else
using X = const char*;
#define X_PARAMETER X
#endif

// TMA brings the codes, and x too if arrange_x has put it in the decoder's order.
__device__ void load_boxes(Thread t, Pipeline<STAGES> pipeline, Work work, X x, const TensorMap& weights) {
  for (Job job; work.next(job);) {
#pragma unroll 1
    for (unsigned step = job.begin; step < job.end; ++step, pipeline.advance()) {
      pipeline.wait_until_empty();
      if (!elect_one()) continue;
      publish_to_async_proxy();  // the consumers' loads of this stage come before TMA's writes
      arrive_expecting(pipeline.full(), CODE_BYTES + (ARRANGED ? work.slice_rows / 8 * X_OCTET_BYTES : 0));
      load_box(weights_to(t, pipeline.stage), weights, weights_corner(t, job.expert, job.group, step),
               pipeline.full());
#if ARRANGED
      load_box(x_stage(t, pipeline.stage), x, x_corner(t, job.slice * work.slice_rows / 8, step), pipeline.full());
#endif
    }
  }
}

// A line's scales for one step are only part of a sector, so those of a batch of steps are copied
// at once. They go to a longer ring than the stages', in which each step has a slot.
__device__ void load_scales(Thread t, Pipeline<STAGES> pipeline, Work work, const char* scales) {
  unsigned done = 0;  // steps, over all jobs
  for (Job job; work.next(job);) {
    const char* of_expert = scales + scales_start(job.expert);
#pragma unroll 1
    for (unsigned step = job.begin; step < job.end; ++step, ++done, pipeline.advance()) {
      pipeline.wait_until_empty();
      const unsigned batch = step / SCALE_STEPS, own_step = batch * SCALE_STEPS + scales_step(t);
      if ((step == job.begin || step % SCALE_STEPS == 0) && step <= own_step && own_step < job.end) {
        const unsigned own_slot = (done + own_step - step) % SCALE_SLOTS;
        // Copies of under 4 bytes go through registers, so many are loaded at once.
#pragma unroll SCALE_BYTES < 4 ? 32 : SCALE_COPIES / SCALE_STEPS
        for (unsigned i = 0; i < SCALE_COPIES; ++i) {
          start_copy<SCALE_BYTES>(scales_to(t, own_slot, i), of_expert + scales_at(t, job.group, batch, i),
                                  scales_inside(t, job.group, batch, i));
        }
      }
      SCALE_BYTES < 4 ? arrive(pipeline.full()) : arrive_after_copies(pipeline.full());
    }
  }
  commit_copies();
  wait_for_copies<0>();
}

#if !ARRANGED
// The two warps copy 16 rows at a turn, and read and reorder only the turns that the slice has.
constexpr unsigned FEWEST_TURNS = (NARROWEST + 15) / 16;

// For its row of each turn, a thread copies the same word of four quads, with zeros past k.
__device__ void start_x(Thread t, unsigned step, unsigned stage, const char* (&rows)[X_ROWS], unsigned turns) {
#pragma unroll 1
  for (unsigned piece = 0; piece < sizeof(Vector) / X_BYTES; ++piece) {
#pragma unroll
    for (unsigned i = 0; i < X_ROWS; ++i) {
      const bool needed = i < FEWEST_TURNS || i < turns;
      const char* first = opaque(rows[i] + x_at(t, step, i, 0, piece));  // the others are constant offsets
#pragma unroll
      for (unsigned quad = 0; quad < 4; ++quad) {
        const long long offset = x_at(t, step, i, quad, piece) - x_at(t, step, i, 0, piece);
        start_copy<X_BYTES>(x_to(t, stage, i, quad) + piece * X_BYTES, first + offset,
                            needed && x_inside(t, step, i, quad, piece));
      }
    }
  }
}

// It then puts them in the decoder's order, in place. They are its own, so it waits for nobody.
__device__ void reorder_x(Thread t, unsigned stage, unsigned turns) {
  constexpr unsigned AHEAD = RESIDENT == 1 ? 1 : 0;  // where registers allow, the next row is loaded early
  Vector words[X_ROWS][4];
#pragma unroll
  for (unsigned i = 0; i < X_ROWS + AHEAD; ++i) {
#pragma unroll
    for (unsigned quad = 0; quad < 4; ++quad) {
      if (i < X_ROWS) words[i][quad] = load_shared_vector(x_to(t, stage, i, quad));
    }
#pragma unroll
    for (unsigned pair = 0; pair < 4; ++pair) {
      if (i >= AHEAD) store_shared(x_to(t, stage, i - AHEAD, pair), same_pair(words[i - AHEAD], pair));
    }
    if (i + 1 >= FEWEST_TURNS + AHEAD && i + 1 >= turns + AHEAD) break;
  }
}

// A step's copies start as soon as its stage is empty. They are reordered and handed over LAG steps
// later, by which time they have usually landed.
__device__ void load_x(Thread t, Pipeline<STAGES> pipeline, Work work, const char* x) {
  Ring<STAGES> oldest;
  unsigned waiting = 0;  // the turns of each step that has started, 4 bits each, the newest lowest
  const auto hand_over_oldest = [&](unsigned newest_turns) {
    commit_copies();
    waiting = waiting << 4 | newest_turns;
    const unsigned turns = waiting >> 4 * LAG & 15;
    if (turns == 0) return;
    wait_for_copies<LAG>();
    reorder_x(t, oldest.stage, turns);
    publish_to_async_proxy();
    arrive(pipeline.full(oldest.stage));
    oldest.advance();
  };
  for (Job job; work.next(job);) {
    const unsigned turns = (job.rows + 15) / 16;
    const char* rows[X_ROWS];  // past a slice's last row, that row again: its sums are never written
#pragma unroll
    for (unsigned i = 0; i < X_ROWS; ++i) rows[i] = opaque(x + x_start(0, work.row(job, min(x_row(t, i), job.rows - 1))));
#pragma unroll 1
    for (unsigned step = job.begin; step < job.end; ++step, pipeline.advance()) {
      pipeline.wait_until_empty();
      start_x(t, step, pipeline.stage, rows, turns);
      hand_over_oldest(turns);
    }
  }
#pragma unroll 1
  for (unsigned i = 0; i < LAG; ++i) hand_over_oldest(0);
}
#endif

__device__ void produce(Thread t, Pipeline<STAGES> pipeline, Work work, X x, const TensorMap& weights,
                        const char* scales) {
  if (t.warp == BOX_WARP) {
    load_boxes(t, pipeline, work, x, weights);
  } else if (t.warp == SCALE_WARP) {
    load_scales(t, pipeline, work, scales);
  } else {
#if !ARRANGED
    t.warp -= FIRST_X_WARP;
    load_x(t, pipeline, work, x);
#endif
  }
}
