// Many rows of x by the weights, which are decoded a panel at a time into the first-level cache.
//
// Lanes run along the lines, so no sum crosses lanes and no row is padding. Only packed words and
// scales are transposed to get there, which is an eighth of the work of transposing their values.

enum {
  PANEL_LINES = VECTORS * LANES,
  UNROLLED = 4,      // values of k in one turn of the inner loop
  CACHED_ROWS = 32,  // up to here, all of x is taken to stay in the second-level cache
};

// Decode one step of a vector's worth of lines.
INLINE void decode_step(float *panel, const Lines *w, int first, Step step, Ahead *ahead) {
  Floats words[LANES], scales[STEP_BLOCKS];
  UNROLL for (int i = 0; i < LANES; i++) words[i] = load_scales(w, first + i, step);
  transpose(words);
  UNROLL for (int i = 0; i < STEP_BLOCKS; i++) scales[i] = words[i * BLOCK / WORD];
  UNROLL for (int i = 0; i < LANES; i++) words[i] = (Floats)load_codes(w, first + i, step);
  transpose(words);
  for (int word = 0; word < LANES; word++) {
    const Floats scale = scales[k_in_step(word, 0) / BLOCK];
    const Words codes = (Words)words[word];
    float *to = panel + panel_at(k_in_step(word, 0), 0);
    prefetch(ahead, STEP, SECOND_LEVEL);
    UNROLL for (int code = 0; code < WORD; code++)
      store(to + panel_at(code, 0), decode(codes, code) * scale);
  }
}

APART Ahead decode_panel(float *panel, const Lines *w, int first, int64_t start, int depth,
                         Ahead ahead) {
  for (int i = 0; i < depth; i += STEP) {
    const Step step = w->steps[(start + i) / STEP];
    for (int v = 0; v < VECTORS; v++)
      decode_step(panel + panel_at(i, v), w, first + v * LANES, step, &ahead);
  }
  return ahead;
}

// A panel by a few rows of x. Their tile of sums stays in registers meanwhile.
INLINE void multiply_tile(float *out, bool adds, const float *panel, const float *x, int depth,
                          const int rows) {
  Floats sums[TILE_ROWS][VECTORS] = {0};
  const float *next_rows = x + many_rows_x_at(rows, 0), *end = x + depth;
  for (; x < end; x += UNROLLED, panel += panel_at(UNROLLED, 0)) {
    UNROLL for (int i = 0; i < UNROLLED * TILE_ROWS; i += 16, next_rows += 16)
      __builtin_prefetch(next_rows);
    UNROLL for (int i = 0; i < UNROLLED; i++) {
      Floats values[VECTORS];
      UNROLL for (int v = 0; v < VECTORS; v++) {
        values[v] = load(panel + panel_at(i, v));
        HOLD(values[v]);
      }
      UNROLL for (int row = 0; row < rows; row++) {
        const Floats xs = splat(x[many_rows_x_at(row, i)]);
        UNROLL for (int v = 0; v < VECTORS; v++)
          sums[row][v] = multiply_add(values[v], xs, sums[row][v]);
      }
    }
  }
  UNROLL for (int row = 0; row < rows; row++) UNROLL for (int v = 0; v < VECTORS; v++) {
    float *to = out + sum_at(row, v * LANES);
    store(to, adds ? load(to) + sums[row][v] : sums[row][v]);
  }
}

APART void multiply_panel(float *out, bool adds, const float *panel, const float *x, int depth,
                          int rows) {
  for (int row = 0, height; row < rows; row += height) {
    // The last two tiles share their rows, since a low one has too few sums to hide their latency.
    const int left = rows - row;
    height = left <= TILE_ROWS ? left : least(TILE_ROWS, (left + 1) / 2);
    UNROLL for (int fixed = 1; fixed <= TILE_ROWS; fixed++)
      if (height == fixed)
        multiply_tile(out + sum_at(row, 0), adds, panel, x + many_rows_x_at(row, 0), depth, fixed);
  }
}

static void many_rows(float *out, const Lines *w, const float *x, int64_t rows) {
  ALIGNED float panel[DEPTH * PANEL_LINES];
  // An x that is too large to stay in the cache meets several panels before k moves on.
  const int64_t sweep = rows <= CACHED_ROWS ? PANEL_LINES : w->count;
  for (int64_t line = 0; line < w->count; line += sweep) {
    Ahead ahead = ahead_of(w, line, sweep * w->pitch);
    for (int64_t start = 0; start < w->k; start += DEPTH) {
      const int depth = least(DEPTH, round_up(w->k - start, UNROLLED));
      for (int first = line; first < line + sweep; first += PANEL_LINES) {
        ahead = decode_panel(panel, w, first, start, depth, ahead);
        multiply_panel(out + sum_at(0, first), start > 0, panel, x + start * rows, depth, rows);
      }
    }
  }
}
