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
    const Floats largest = load_steps_across(values, x + first), least = largest / 127;
    const Floats next_up = (Floats)((Ints)least + ((largest > 0) & 1));
    const Floats factors = choose(least < FLT_MIN, next_up, round_up_to_bits(least, 11));
    const Floats divisors = choose(factors == 0, splat(1), factors);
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

// Each step is decoded once, and stays in registers for `turns` times `rows` rows.
INLINE void int8_rows(Floats totals[][VECTORS], Panel w, const Int8Step *x, int64_t stride,
                      int64_t turns, const int rows) {
  for (; w.depth > 0; next_step(&w), x += stride) {
    const ByteStep bytes = decode_byte_step(&w);
    Floats scales[VECTORS];
    UNROLL for (int v = 0; v < VECTORS; v++) scales[v] = load_scales(&w, v);
    for (int64_t first = 0; first < turns * rows; first += rows)
      UNROLL for (int row = 0; row < rows; row++)
        add_int8_step(totals[first + row], &bytes, scales, x + first + row);
  }
}

// Rows go four at a turn. Those that are left over decode the panel again.
static void multiply_int8(float *sums, const Panel *w, const void *arranged, int64_t rows) {
  enum { TURN = 4 };
  const Int8Step *x = arranged;
  const int64_t whole = rows > TURN ? rows / TURN * TURN : 0;
  if (whole) int8_rows((Floats(*)[VECTORS])sums, *w, x, rows, whole / TURN, TURN);
  UNROLL for (int left = 1; left <= TURN; left++) {
    if (rows - whole != left) continue;
    Floats totals[TURN][VECTORS];
    clear_tile(totals, left);
    int8_rows(totals, *w, x + whole, rows, 1, left);
    add_tile(sums + sum_at(whole, 0), totals, left);
  }
}

static const Kernel int8 = {arrange_int8, STEP, sizeof(Int8Step), multiply_int8, SPAN};
