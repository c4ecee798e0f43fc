// A few rows of x by the weights, which go from memory through registers once. A lane sums the 16
// products of a step, and then multiplies by the scale.

// A piece of x is a step, as it is.
static void arrange_few_rows(char *to, int64_t stride, const float *x) {
  for (int k = 0; k < RUN; k += STEP, to += stride) memcpy(to, x + k, STEP * sizeof *x);
}

// Add one step's products to `totals`.
INLINE void add_float_step(Floats totals[][VECTORS], const Panel *w, const float *x, const int rows) {
  Floats sums[FEW_ROWS_MOST_ROWS][VECTORS];
  UNROLL for (int word = 0; word < 2; word++) {
    LOAD_NO_EARLIER();
    Words words[VECTORS][2];
    UNROLL for (int v = 0; v < VECTORS; v++) load_step(words[v], w, v);
    UNROLL for (int i = 0; i < WORD; i++) {
      const int code = i % 4 * 2 + i / 4;  // low nibbles first, since they share a lookup
      Floats values[VECTORS];
      UNROLL for (int v = 0; v < VECTORS; v++) values[v] = decode(words[v][word], code);
      UNROLL for (int row = 0; row < rows; row++) {
        const Floats xs = splat(x[few_rows_x_at(row, word, code)]);
        UNROLL for (int v = 0; v < VECTORS; v++) {
          sums[row][v] = word || i ? multiply_add(values[v], xs, sums[row][v]) : values[v] * xs;
          HOLD(sums[row][v]);
        }
      }
    }
  }
  UNROLL for (int v = 0; v < VECTORS; v++) {
    const Floats scales = load_scales(w, v);
    UNROLL for (int row = 0; row < rows; row++)
      totals[row][v] = multiply_add(sums[row][v], scales, totals[row][v]);
  }
}

INLINE void few_rows_of(float *sums, Panel w, const float *x, const int rows) {
  Floats totals[FEW_ROWS_MOST_ROWS][VECTORS];
  clear_tile(totals, rows);
  for (; w.depth > 0; next_step(&w), x += few_rows_x_at(rows, 0, 0))
    add_float_step(totals, &w, x, rows);
  add_tile(sums, totals, rows);
}

static void multiply_few_rows(float *sums, const Panel *w, const void *x, int64_t rows) {
  UNROLL for (int fixed = 1; fixed <= FEW_ROWS_MOST_ROWS; fixed++)
    if (rows == fixed) few_rows_of(sums, *w, x, fixed);
}

static const Kernel few_rows = {arrange_few_rows, STEP, STEP * sizeof(float), multiply_few_rows, SPAN};
