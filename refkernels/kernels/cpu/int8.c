// x rounded to int8, with one factor for each step, by the weights as bytes.

typedef struct {
  int32_t bytes[STEP_WORDS];
  float factor;
  float correction;  // takes CODE_OFFSET off the product, and is exact: the factor has 11 bits
} Int8Step;

// A step that is not finite gets a factor that is not, so its row's sums are computed again.
static void arrange_int8(char *to, int64_t stride, const float *x) {
  for (int first = 0; first < RUN; first += LANES * STEP) {
    Floats values[STEP];
    const Floats factors = round_up_to_bits(load_steps_across(values, x + first) / 127, 11);
    const Floats divisors = factors - to_floats(factors == 0);  // 1 in place of 0
    Ints rounded[STEP], words[STEP_WORDS];
    Bits sums = {0};
    for (int k = 0; k < STEP; k++) sums += (Bits)(rounded[k] = round_to_ints(values[k] / divisors));
    pack_bytes(words, rounded, 0);
    const Floats corrections = to_floats((Ints)sums) * -CODE_OFFSET * factors;
    for (int lane = 0; lane < LANES; lane++, to += stride) {
      Int8Step *step = (Int8Step *)to;
      UNROLL for (int i = 0; i < STEP_WORDS; i++) step->bytes[i] = words[i][lane];
      step->factor = factors[lane], step->correction = corrections[lane];
    }
  }
}

INLINE void add_int8_step(Floats totals[VECTORS], const ByteStep *w, const Floats scales[VECTORS],
                          const Int8Step *x) {
  Ints dots[VECTORS];
  dot_step(dots, w, x->bytes, 1);
  const Floats factor = splat(x->factor), correction = splat(x->correction);
  UNROLL for (int v = 0; v < VECTORS; v++) {
    const Floats sums = multiply_add(to_floats(dots[v]), factor, correction);
    totals[v] = multiply_add(sums, scales[v], totals[v]);
  }
}

// Each step is decoded once, and stays in registers for all the rows.
INLINE void int8_rows(Floats totals[][VECTORS], const Panel w, const Int8Step *x, int64_t rows) {
  for (uint64_t step = 0; step * STEP < w.depth; step++) {
    prefetch_step(&w, step);
    const ByteStep bytes = decode_byte_step(&w, step);
    Floats scales[VECTORS];
    UNROLL for (int v = 0; v < VECTORS; v++) scales[v] = load_scales(&w, v, step);
    _Pragma("GCC unroll 4") for (int64_t row = 0; row < rows; row++)
      add_int8_step(totals[row], &bytes, scales, x++);
  }
}

static void multiply_int8(float *sums, const Panel *w, const void *x, int64_t rows) {
  if (rows > 1) return int8_rows((Floats(*)[VECTORS])sums, *w, x, rows);
  Floats totals[1][VECTORS];  // so that one row's sums do not wait on memory
  clear_tile(totals, 1);
  int8_rows(totals, *w, x, 1);
  add_tile(sums, totals, 1);
}

static const Kernel int8 = {arrange_int8, STEP, sizeof(Int8Step), multiply_int8, SPAN};
