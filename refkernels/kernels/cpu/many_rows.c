// Many rows of x by the weights. A panel is decoded to floats in the first-level cache, and then
// multiplied by a few rows at a time, whose tile of sums stays in registers.

enum { DEPTH = MANY_ROWS_DEPTH, UNROLLED = 4 };  // values of k in a panel, and in a loop's turn

APART void decode_panel(float *decoded, Panel w) {
  for (; w.depth > 0; next_step(&w), decoded += decoded_at(STEP, 0)) {
    UNROLL for (int v = 0; v < VECTORS; v++) {
      Words words[2];
      load_step(words, &w, v);
      const Floats scales = load_scales(&w, v);
      UNROLL for (int k = 0; k < STEP; k++)
        store(decoded + decoded_at(k, v), decode(words[k / WORD], k % WORD) * scales);
    }
  }
}

INLINE void multiply_tile(float *sums, const float *decoded, const float *x, int64_t depth,
                          const int rows) {
  Floats tile[TILE_ROWS][VECTORS];
  clear_tile(tile, rows);
  UNROLL for (int i = 0; i < rows * PANEL_LINES; i += 16) __builtin_prefetch(sums + i);
  const float *next_rows = x + many_rows_x_at(rows, 0), *end = x + depth;
  for (; x < end; x += UNROLLED, decoded += decoded_at(UNROLLED, 0)) {
    UNROLL for (int i = 0; i < UNROLLED * TILE_ROWS; i += 16) __builtin_prefetch(next_rows + i);
    next_rows += UNROLLED * TILE_ROWS;
    UNROLL for (int k = 0; k < UNROLLED; k++) {
      Floats values[VECTORS];
      UNROLL for (int v = 0; v < VECTORS; v++) {
        values[v] = load(decoded + decoded_at(k, v));
        HOLD(values[v]);
      }
      UNROLL for (int row = 0; row < rows; row++) {
        const Floats xs = splat(x[many_rows_x_at(row, k)]);
        UNROLL for (int v = 0; v < VECTORS; v++)
          tile[row][v] = multiply_add(values[v], xs, tile[row][v]);
      }
    }
  }
  add_tile(sums, tile, rows);
}

static void multiply_many_rows(float *sums, const Panel *w, const void *arranged, int64_t rows) {
  ALIGNED float decoded[DEPTH * PANEL_LINES];
  const float *x = arranged;
  decode_panel(decoded, *w);
  for (int64_t row = 0, height; row < rows; row += height) {
    // The last two tiles share their rows, since a low one has too few sums to hide their latency.
    const int64_t left = rows - row;
    height = left <= TILE_ROWS ? left : least(TILE_ROWS, (left + 1) / 2);
    UNROLL for (int fixed = 1; fixed <= TILE_ROWS; fixed++)
      if (height == fixed)
        multiply_tile(sums + sum_at(row, 0), decoded, x + many_rows_x_at(row, 0), w->depth, fixed);
  }
}

static const Kernel many_rows = {NULL, DEPTH, DEPTH * sizeof(float), multiply_many_rows, DEPTH};
