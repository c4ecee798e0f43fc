// What the kernels that multiply bytes share.
//
// Twice a code is an integer from -12 to 12. x86 multiplies unsigned bytes by signed ones, so there
// CODE_OFFSET is added to it, and its share of a sum is taken off again by the sum of x's bytes.

enum { STEP_WORDS = STEP / 4 };  // that hold a byte for each value of a step

// One step of a panel as bytes. `k_of_byte` says which value each one is.
typedef struct {
  Words bytes[VECTORS][STEP_WORDS];
} ByteStep;

INLINE ByteStep decode_byte_step(const Panel *w) {
  ByteStep decoded;
  UNROLL for (int v = 0; v < VECTORS; v++) {
    Words words[2];
    load_step(words, w, v);
    UNROLL for (int i = 0; i < STEP_WORDS; i++)
      decoded.bytes[v][i] = decode_bytes(words[i / 2], i % 2);
  }
  return decoded;
}

// Add each line's dot product with one step of x's bytes to `dots`, which may wrap around.
INLINE void add_dots(Bits dots[VECTORS], const ByteStep *w, const int32_t *x) {
  Words sums[VECTORS];
  UNROLL for (int v = 0; v < VECTORS; v++) sums[v] = (Words)(HAS_DOT_PRODUCT ? dots[v] : (Bits){0});
  UNROLL for (int i = 0; i < STEP_WORDS; i++) UNROLL for (int v = 0; v < VECTORS; v++) {
    sums[v] = add_products(sums[v], w->bytes[v][i], (Words)splat_bits(x[i]));
    HOLD(sums[v]);
  }
#if HAS_DOT_PRODUCT
  UNROLL for (int v = 0; v < VECTORS; v++) dots[v] = (Bits)sums[v];
#else
  UNROLL for (int v = 0; v < VECTORS; v++) dots[v] += widen(sums[v]);
#endif
}

// Turn LANES steps of x so that a lane is a step, which leaves no work across lanes. Returns each
// step's largest magnitude, which is NaN if any value is.
INLINE Floats load_steps_across(Floats values[STEP], const float *x) {
  Ints turned[2][STEP];
  UNROLL for (int i = 0; i < STEP; i++) turned[0][i] = (Ints)load(x + i * LANES);
  UNROLL for (int round = 0; round < 4; round++) UNROLL for (int i = 0; i < STEP / 2; i++) {
    const Ints a = turned[round % 2][2 * i], b = turned[round % 2][2 * i + 1];
    turned[1 - round % 2][i] = SHUFFLE(a, b, EVEN_LANES);  // each round sorts by one bit of k
    turned[1 - round % 2][STEP / 2 + i] = SHUFFLE(a, b, ODD_LANES);
  }
  Floats largest = {0};
  UNROLL for (int k = 0; k < STEP; k++) {
    values[k] = (Floats)turned[0][k];
    const Floats size = magnitude(values[k]);
    largest = choose((Ints)size > (Ints)largest, size, largest);
  }
  return largest;
}

// Round positive floats up to this many significant bits. NaN stays NaN or becomes infinity.
INLINE Floats round_up_to_bits(Floats values, const int bits) {
  const int32_t dropped = (1 << (24 - bits)) - 1;
  const Ints is_number = values == values;
  return (Floats)(((Ints)values + (dropped & is_number)) & ~dropped);
}

// Pack byte number `plane` of each value of a step, in the order of `ByteStep`.
INLINE void pack_bytes(Ints words[STEP_WORDS], const Ints values[STEP], const int plane) {
  UNROLL for (int i = 0; i < STEP_WORDS; i++) {
    Bits word = {0};
    UNROLL for (int byte = 0; byte < 4; byte++)
      word |= ((Bits)values[k_of_byte(i, byte)] >> 8 * plane & 255) << 8 * byte;
    words[i] = (Ints)word;
  }
}
