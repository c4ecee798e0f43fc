// A few rows of x by the weights, which go from memory through registers once.
//
// Lanes run along k. Each holds one word of a line: eight codes under one scale. x is arranged in
// that order, so a lane sums its eight products and then multiplies by the scale once.

enum {
  LINES = 4,           // that share each load of x
  LEAST_AHEAD = 8192,  // weights between a prefetch and its load
};

INLINE void arrange_step(float *to, const float *in_order) {
  for (int lane = 0; lane < LANES; lane++)
    UNROLL for (int code = 0; code < WORD; code++)
      to[few_rows_x_at(0, code, lane)] = in_order[k_in_step(lane, code)];
}

// Add a step of some lines to their sums. The lines take turns, to hide each one's latency.
INLINE void add_step(Floats sums[][FEW_ROWS], const Lines *w, int first, Step step, const float *x,
                     const int rows) {
  Words words[LINES_IN_TURN];
  Floats unscaled[LINES_IN_TURN][FEW_ROWS];
  UNROLL for (int line = 0; line < LINES_IN_TURN; line++)
    words[line] = load_codes(w, first + line, step);
  UNROLL for (int i = 0; i < WORD; i++) UNROLL for (int line = 0; line < LINES_IN_TURN; line++) {
    const int code = i % 4 * 2 + i / 4;  // low nibbles first, since they share a lookup
    const Floats values = decode(words[line], code);
    UNROLL for (int row = 0; row < rows; row++) {
      const Floats xs = load(x + few_rows_x_at(row, code, 0));
      unscaled[line][row] = i ? multiply_add(values, xs, unscaled[line][row]) : values * xs;
    }
  }
  UNROLL for (int line = 0; line < LINES_IN_TURN; line++) {
    const Floats scales = load_scales(w, first + line, step);
    UNROLL for (int row = 0; row < rows; row++)
      sums[line][row] = multiply_add(unscaled[line][row], scales, sums[line][row]);
  }
}

INLINE void few_rows_of(float *out, const Lines *w, const float *x, const int rows) {
  const Step *end = w->steps + ceil_div(w->k, STEP);
  const int64_t distance = most(LINES * w->pitch, LEAST_AHEAD);
  for (int first = 0; first < w->count; first += LINES) {
    Floats sums[LINES][FEW_ROWS] = {0};
    Ahead ahead = ahead_of(w, first, distance);
    const float *xs = x;
    for (const Step *step = w->steps; step < end; step++, xs += few_rows_x_at(rows, 0, 0)) {
      prefetch(&ahead, LINES * STEP, FIRST_LEVEL);
      UNROLL for (int line = 0; line < LINES; line += LINES_IN_TURN)
        add_step(sums + line, w, first + line, *step, xs, rows);
    }
    UNROLL for (int i = 0; i < rows; i++)
      store_totals(out + sum_at(i, first), sums[0][i], sums[1][i], sums[2][i], sums[3][i]);
  }
}

static void few_rows(float *out, const Lines *w, const float *x, int64_t rows) {
  UNROLL for (int fixed = 1; fixed <= FEW_ROWS; fixed++)
    if (rows == fixed) few_rows_of(out, w, x, fixed);
}
