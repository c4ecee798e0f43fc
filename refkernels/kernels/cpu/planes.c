// One row of x as 24-bit integers, in three planes of int8, by the weights as bytes. That takes
// fewer instructions than decoding the weights to floats.
//
// The product stays exact. A step goes as integers only if they hold each of its values to 17 bits,
// and as floats otherwise: where a value is far below the step's largest, or is not finite.

enum { PLANES = 3, LARGEST_INTEGER = 0x7F7F00 };  // with room for rounding errors

// A value may be off by one part in PRECISION. Of an error of 1e-5, that leaves 47 roundings.
enum { PRECISION = 140000, PLANES_DEPTH = 32 * STEP };

typedef struct {
  int32_t is_floats;
  union {
    float floats[STEP];
    struct {
      int32_t planes[PLANES][STEP_WORDS];
      uint32_t correction;  // takes CODE_OFFSET off the product
      float factor;
    };
  };
} PlaneStep;

// Round steps to multiples of their factors. Returns which of them are held to 17 bits.
static Ints round_steps(Ints rounded[STEP], const Floats values[STEP], Floats factors) {
  const Floats inverses = 1 / choose(factors == 0, splat(1), factors);
  Ints is_held = factors < INFINITY;
  for (int k = 0; k < STEP; k++) {
    rounded[k] = round_to_ints(values[k] * inverses);
    const Floats error = magnitude(multiply_add(to_floats(rounded[k]), factors, -values[k]));
    is_held &= error * (float)PRECISION <= magnitude(values[k]);
  }
  return is_held;
}

// Factors of at least `least` that divide each step's smallest value, which is the hardest to hold.
// They are infinite where there is none, or it is so small that products could underflow.
static Floats fit_factors(const Floats values[STEP], Floats least) {
  Floats smallest = splat(INFINITY);
  for (int k = 0; k < STEP; k++) {
    const Floats size = magnitude(values[k]);
    smallest = choose((size < smallest) & (size > 0), size, smallest);
  }
  const Floats factors = smallest / to_floats(round_to_ints(smallest / least - 0.5f));
  return choose(factors > 0x1p-100f, factors, splat(INFINITY));
}

// A power of two is tried first, since it holds a 16-bit x with no error. With normal float32 that
// leaves one step in eight, and a fitted factor one in two hundred.
static void arrange_planes(char *to, int64_t stride, const float *x) {
  for (int first = 0; first < RUN; first += LANES * STEP) {
    Floats values[STEP];
    Ints digits[STEP], words[PLANES][STEP_WORDS];
    const Floats least = load_steps_across(values, x + first) / LARGEST_INTEGER;
    Floats factors = round_up_to_bits(least, 1);
    Ints is_held = round_steps(digits, values, factors);
    if (any(~is_held)) {
      factors = choose(is_held, factors, fit_factors(values, least));
      is_held = round_steps(digits, values, factors);
    }
    Bits sums = {0};
    for (int k = 0; k < STEP; k++) {
      sums += (Bits)digits[k];
      digits[k] = (Ints)(((Bits)digits[k] + 0x8080) ^ 0x8080);  // now each byte is a signed digit
    }
    UNROLL for (int plane = 0; plane < PLANES; plane++) pack_bytes(words[plane], digits, plane);
    for (int lane = 0; lane < LANES; lane++, to += stride) {
      PlaneStep *step = (PlaneStep *)to;
      UNROLL for (int plane = 0; plane < PLANES; plane++)
        UNROLL for (int i = 0; i < STEP_WORDS; i++) step->planes[plane][i] = words[plane][i][lane];
      step->correction = sums[lane] * -CODE_OFFSET, step->factor = factors[lane];
      step->is_floats = !is_held[lane];
      if (step->is_floats) memcpy(step->floats, x + first + lane * STEP, sizeof step->floats);
    }
  }
}

INLINE void add_plane_step(Floats totals[VECTORS], const Panel *w, const PlaneStep *x) {
  const ByteStep bytes = decode_byte_step(w);
  Bits dots[VECTORS] = {0};  // they may wrap on the way, and the whole fits int32
  UNROLL for (int plane = PLANES - 1; plane >= 0; plane--) {
    UNROLL for (int v = 0; v < VECTORS; v++) dots[v] <<= 8;
    add_dots(dots, &bytes, x->planes[plane]);
  }
  UNROLL for (int v = 0; v < VECTORS; v++) {
    const Floats products = to_floats((Ints)(dots[v] + x->correction)) * x->factor;
    totals[v] = multiply_add(products, load_scales(w, v), totals[v]);
  }
}

static void multiply_planes(float *sums, const Panel *panel, const void *arranged, int64_t rows) {
  Panel w = *panel;
  const PlaneStep *x = arranged;
  Floats totals[1][VECTORS];
  clear_tile(totals, 1);
  for (; w.depth > 0; next_step(&w), x++) {
    if (__builtin_expect(x->is_floats, false))
      add_float_step(totals, &w, x->floats, 1, 0, VECTORS);
    else
      add_plane_step(totals[0], &w, x);
  }
  add_tile(sums, totals, 1);
}

static const Kernel planes = {arrange_planes, STEP, sizeof(PlaneStep), multiply_planes,
                              PLANES_DEPTH};
