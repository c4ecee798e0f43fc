// From one row's sums to y: the tensor scale, the bias, and float64 where float32 ran out of range.
// A sum that overflowed is infinite or NaN, and X_UNIT keeps underflow from mattering.

// One row of x and of y, on the lines of one task.
typedef struct {
  const Operand *x_layout;
  const char *x;
  const Lines *lines;
  int64_t count;
  bool divides;
  const float *factors;  // the tensor scale of each line
  const float *added[2];  // the bias and what y held, or null
} Row;

static double sum_magnitudes(const float *values, int64_t count) {
  double sum = 0;
  for (int64_t i = 0; i < count; i++) sum += fabs(values[i]);
  return sum;
}

// Compute again the results whose products are not finite. If x has a NaN, the results are NaN
// already, and if it has an infinity, its finite steps cannot matter.
APART void redo_in_float64(float *results, const float *products, const Row *row) {
  const int64_t k = row->lines->all->k;
  ALIGNED float x[STEP];
  bool has_infinity = false;
  for (int64_t start = 0; start < k; start += STEP) {
    read_floats(x, row->x_layout, row->x, start, least(STEP, k - start));
    const double size = sum_magnitudes(x, least(STEP, k - start));
    if (isnan(size)) return;
    if (isinf(size)) has_infinity = true;
  }
  double sums[TASK_LINES] = {0}, weights[STEP];
  for (int64_t start = 0; start < k; start += STEP) {
    const int64_t count = least(STEP, k - start);
    read_floats(x, row->x_layout, row->x, start, count);
    if (has_infinity && isfinite(sum_magnitudes(x, count))) continue;
    for (int64_t line = 0; line < row->count; line++) {
      if (isfinite(products[line])) continue;
      read_weights(weights, row->lines, line, start);
      for (int64_t i = 0; i < count; i++) sums[line] += weights[i] * x[i];
    }
  }
  for (int64_t line = 0; line < row->count; line++) {
    if (isfinite(products[line])) continue;
    double sum = sums[line] * (X_UNIT / SUM_UNIT);
    sum = row->divides ? sum / row->factors[line] : sum * row->factors[line];
    for (int i = 0; i < 2; i++)
      if (row->added[i]) sum += row->added[i][line];
    results[line] = sum;
  }
}

// `sums` is the row's in the task's first panel, and the next panel's lie `stride` further.
INLINE void find_results(float *results, const float *sums, int64_t stride, const Row *row) {
  ALIGNED float products[TASK_LINES];
  Ints is_lost = {0};
  for (uint64_t i = 0; i < (uint64_t)row->count; i += LANES) {
    const Floats sum = in_line_order(load(sums + i / PANEL_LINES * stride + i % PANEL_LINES));
    const Floats factor = load(row->factors + i);
    Floats result = (row->divides ? sum / factor : sum * factor) * (1.0f / SUM_UNIT);
    store(products + i, result);
    is_lost |= ~(magnitude(result) < INFINITY);
    UNROLL for (int j = 0; j < 2; j++)
      if (row->added[j]) result += load(row->added[j] + i);
    store(results + i, result);
  }
  if (any(is_lost)) redo_in_float64(results, products, row);
}
