// A few rows of x by float16 or bfloat16 weights, as in a model's output head. Lanes run along k.
// Four lines are read side by side, since several streams get more from memory than one.

enum { STREAMS = 4, CHUNK = CACHE_LINE / 2, PREFETCH_VALUES = 512 };

// Multiply whole chunks of four lines by `rows` of the `all_rows` that are arranged.
INLINE void multiply_streams(float *out, const Panel w, int64_t first, const float *x,
                             int64_t all_rows, const int rows, const int type) {
  Floats sums[HALVES_TILE_ROWS][STREAMS] = {0};
  const uint16_t *lines[STREAMS];
  UNROLL for (int i = 0; i < STREAMS; i++)
    lines[i] = w.values + least(first + i, w.lines - 1) * w.line_stride;
  const int64_t distance = least(PREFETCH_VALUES, w.depth);
  for (int64_t k = 0; k + CHUNK <= w.depth; k += CHUNK) {
    int64_t ahead = k + distance;
    if (ahead >= w.depth) ahead += STREAMS * w.line_stride - w.depth;  // on to the next four lines
    UNROLL for (int s = 0; s < STREAMS; s++) __builtin_prefetch(lines[s] + ahead);
    const float *xs = x + halves_x_at((uint64_t)k / RUN * all_rows, (uint64_t)k % RUN);
    UNROLL for (int i = 0; i < CHUNK; i += LANES) UNROLL for (int s = 0; s < STREAMS; s++) {
      const Floats values = (type == FLOAT16 ? load_halves : load_bfloats)(lines[s] + k + i);
      UNROLL for (int row = 0; row < rows; row++)
        sums[row][s] = multiply_add(values, load(xs + halves_x_at(row, i)), sums[row][s]);
    }
  }
  UNROLL for (int row = 0; row < rows; row++)
    add_totals(out + sum_at(row, first), sums[row][0], sums[row][1], sums[row][2], sums[row][3]);
}

static void multiply_chunks(float *sums, const Panel *w, const float *x, int64_t rows) {
  for (int64_t first = 0; first < w->lines; first += STREAMS)
    for (int64_t row = 0; row < rows; row += HALVES_TILE_ROWS)
      UNROLL for (int fixed = 1; fixed <= HALVES_TILE_ROWS; fixed++) {
        if (least(rows - row, HALVES_TILE_ROWS) != fixed) continue;
        const float *xs = x + halves_x_at(row, 0);
        if (w->type == FLOAT16)
          multiply_streams(sums + sum_at(row, 0), *w, first, xs, rows, fixed, FLOAT16);
        else
          multiply_streams(sums + sum_at(row, 0), *w, first, xs, rows, fixed, BFLOAT16);
      }
}

// The ends of the lines, which are less than a chunk, are copied and padded with zeros.
static void multiply_halves(float *sums, const Panel *w, const void *arranged, int64_t rows) {
  const float *x = arranged;
  multiply_chunks(sums, w, x, rows);
  const int64_t left = w->depth % CHUNK, done = w->depth - left;
  if (!left) return;
  ALIGNED uint16_t ends[PANEL_LINES][CHUNK] = {0};
  for (int64_t line = 0; line < w->lines; line++)
    memcpy(ends[line], w->values + line * w->line_stride + done, left * sizeof **ends);
  const Panel padded = {ends[0], CHUNK, w->lines, CHUNK, w->type};
  multiply_chunks(sums, &padded, x + halves_x_at(done / RUN * rows, done % RUN), rows);
}

static const Kernel halves = {NULL, RUN, RUN * sizeof(float), multiply_halves, SPAN};
