// One row of x as 24-bit integers, in three planes of int8, by the weights as bytes. That takes
// fewer instructions than decoding the weights to floats.
//
// The product stays exact. A step goes as integers only if they hold each of its values to 17 bits,
// and as floats otherwise: where a value is far below the step's largest, or is not finite.

enum { PLANES = 3, LARGEST_INTEGER = 0x7F7F7F };

typedef struct {
  int32_t is_floats;
  union {
    float floats[STEP];
    struct {
      int32_t planes[PLANES][STEP_WORDS];
      uint32_t correction;  // takes CODE_OFFSET off the product
      float factor;         // a power of two
    };
  };
} PlaneStep;

static void arrange_planes(char *to, int64_t stride, const float *x) {
  for (int first = 0; first < RUN; first += LANES * STEP) {
    Floats values[STEP];
    const Floats largest = load_steps_across(values, x + first);
    const Floats factors = round_up_to_bits(largest / (LARGEST_INTEGER - 1), 1);
    const Floats inverses = 1 / (factors - to_floats(factors == 0));  // 1 in place of 0
    Ints digits[STEP], words[PLANES][STEP_WORDS], is_held = largest < INFINITY;
    Bits sums = {0};
    for (int k = 0; k < STEP; k++) {
      const Ints rounded = round_to_ints(values[k] * inverses);
      const Floats error = magnitude(to_floats(rounded) * factors - values[k]);
      is_held &= error * 0x1p17f <= magnitude(values[k]);
      sums += (Bits)rounded;
      digits[k] = (Ints)(((Bits)rounded + 0x8080) ^ 0x8080);  // now each byte is a signed digit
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

INLINE void add_plane_step(Floats totals[VECTORS], const Panel *w, int64_t step, const PlaneStep *x) {
  const ByteStep bytes = decode_byte_step(w, step);
  Bits sums[VECTORS];  // they may wrap on the way, and the whole fits int32
  UNROLL for (int v = 0; v < VECTORS; v++) sums[v] = (Bits)splat_word(x->correction);
  UNROLL for (int plane = 0; plane < PLANES; plane++) {
    Ints dots[VECTORS];
    dot_step(dots, &bytes, x->planes[plane], plane == 1 ? 256 : 1);
    UNROLL for (int v = 0; v < VECTORS; v++) sums[v] += (Bits)dots[v] << (plane == 2 ? 16 : 0);
  }
  UNROLL for (int v = 0; v < VECTORS; v++) {
    const Floats products = to_floats((Ints)sums[v]) * splat(x->factor);
    totals[v] = multiply_add(products, load_scales(w, v, step), totals[v]);
  }
}

static void multiply_planes(float *sums, const Panel *panel, const void *arranged, int64_t rows) {
  const Panel w = *panel;
  const PlaneStep *x = arranged;
  Floats totals[1][VECTORS];
  clear_tile(totals, 1);
  for (uint64_t step = 0; step * STEP < w.depth; step++, x++) {
    prefetch_step(&w, step);
    if (__builtin_expect(x->is_floats, false))
      add_float_step(totals, &w, step, x->floats, 1);
    else
      add_plane_step(totals[0], &w, step, x);
  }
  add_tile(sums, totals, 1);
}

static const Kernel planes = {arrange_planes, STEP, sizeof(PlaneStep), multiply_planes, SPAN};
