// x rounded to int8, with one factor for each step, by the weights as bytes.
//
// A dot product is added to the bits of BASE, a float32 whose last bit is worth 1. Read as a float,
// that is BASE plus the dot product, so it needs no conversion.

#define BASE 0x1.8p23f

typedef struct {
  int32_t bytes[STEP_WORDS];
  uint32_t start;  // the bits of BASE, less the share of CODE_OFFSET
  float factor;
  float correction;  // takes BASE off the product, and is exact: the factor has 11 bits
} Int8Step;

// A step that is not finite gets a factor that is not, so its row's sums are computed again.
static void arrange_int8(char *to, int64_t stride, const float *x) {
  for (int first = 0; first < RUN; first += LANES * STEP) {
    Floats values[STEP];
    const Floats factors = round_up_to_bits(load_steps_across(values, x + first) / 127, 11);
    const Floats divisors = choose(factors == 0, splat(1), factors);
    Ints rounded[STEP], words[STEP_WORDS];
    Bits sums = {0};
    for (int k = 0; k < STEP; k++) sums += (Bits)(rounded[k] = round_to_ints(values[k] / divisors));
    pack_bytes(words, rounded, 0);
    const Bits starts = (Bits)splat(BASE) - sums * CODE_OFFSET;
    for (int lane = 0; lane < LANES; lane++, to += stride) {
      Int8Step *step = (Int8Step *)to;
      UNROLL for (int i = 0; i < STEP_WORDS; i++) step->bytes[i] = words[i][lane];
      step->start = starts[lane], step->factor = factors[lane];
      step->correction = -BASE * factors[lane];
    }
  }
}

// Each step is decoded once, and stays in registers for all the rows.
static void multiply_int8(float *sums, const Panel *panel, const void *arranged, int64_t rows) {
  const Int8Step *x = arranged;
  for (Panel w = *panel; w.depth > 0; next_step(&w)) {
    const ByteStep bytes = decode_byte_step(&w);
    Floats scales[VECTORS];
    UNROLL for (int v = 0; v < VECTORS; v++) scales[v] = load_scales(&w, v);
    for (float *row = sums; row < sums + sum_at(rows, 0); row += sum_at(1, 0), x++) {
      Bits dots[VECTORS];
      UNROLL for (int v = 0; v < VECTORS; v++) dots[v] = splat_bits(x->start);
      add_dots(dots, &bytes, x->bytes);
      const Floats factor = splat(x->factor), correction = splat(x->correction);
      UNROLL for (int v = 0; v < VECTORS; v++) {
        const Floats products = multiply_add((Floats)dots[v], factor, correction);
        store(row + v * LANES, multiply_add(products, scales[v], load(row + v * LANES)));
      }
    }
  }
}

static const Kernel int8 = {arrange_int8, STEP, sizeof(Int8Step), multiply_int8, SPAN};
