// A few rows of x by the weights, which go from memory through registers once. A lane sums the 16
// products of a step, and then multiplies by the scale.

// Add one step's products to `totals`, for `across` of the panel's vectors from `first` on.
INLINE void add_float_step(Floats totals[][VECTORS], const Panel *w, const float *x, const int rows,
                           int first, const int across) {
  Floats sums[FEW_ROWS_MOST_ROWS][VECTORS];
  UNROLL for (int word = 0; word < 2; word++) {
    LOAD_NO_EARLIER();
    Words words[VECTORS][2];
    UNROLL for (int v = 0; v < across; v++) load_step(words[v], w, first + v);
    UNROLL for (int i = 0; i < WORD; i++) {
      const int code = i % 4 * 2 + i / 4;  // low nibbles first, since they share a lookup
      Floats values[VECTORS];
      UNROLL for (int v = 0; v < across; v++) values[v] = decode(words[v][word], code);
      UNROLL for (int row = 0; row < rows; row++) {
        const Floats xs = splat(x[few_rows_x_at(row, word, code)]);
        UNROLL for (int v = 0; v < across; v++)
          sums[row][v] = word || i ? multiply_add(values[v], xs, sums[row][v]) : values[v] * xs;
      }
    }
  }
  UNROLL for (int v = 0; v < across; v++) {
    const Floats scales = load_scales(w, first + v);
    UNROLL for (int row = 0; row < rows; row++)
      totals[row][first + v] = multiply_add(sums[row][v], scales, totals[row][first + v]);
  }
}

// More than four rows have registers for only two vectors' sums at a time.
INLINE void few_rows_of(float *sums, Panel w, const float *x, const int rows) {
  const int across = rows <= 4 ? VECTORS : 2;
  Floats totals[FEW_ROWS_MOST_ROWS][VECTORS];
  clear_tile(totals, rows);
  for (; w.depth > 0; next_step(&w), x += few_rows_x_at(rows, 0, 0)) {
    UNROLL for (int row = 0; row < rows; row++)
      __builtin_prefetch(x + few_rows_x_at(2 * rows + row, 0, 0));  // two steps on
    for (int first = 0; first < VECTORS; first += across)
      add_float_step(totals, &w, x, rows, first, across);
  }
  add_tile(sums, totals, rows);
}

static void multiply_few_rows(float *sums, const Panel *w, const void *x, int64_t rows) {
  UNROLL for (int fixed = 1; fixed <= FEW_ROWS_MOST_ROWS; fixed++)
    if (rows == fixed) few_rows_of(sums, *w, x, fixed);
}

static const Kernel few_rows = {NULL, STEP, STEP * sizeof(float), multiply_few_rows, SPAN};
