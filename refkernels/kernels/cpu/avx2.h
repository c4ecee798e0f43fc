// Vector operations for AVX2, with FMA and F16C. avx512.h says what each one does.

#include <immintrin.h>

#define MM(name) _mm256_##name
typedef __m256i Words;

INLINE bool any(Ints mask) { return _mm256_movemask_epi8((Words)mask); }
INLINE Words splat_pair(uint64_t pair) { return _mm256_set1_epi64x(pair); }
INLINE Words repeat(const void *table) {
  return _mm256_broadcastsi128_si256(_mm_loadu_si128(table));
}

INLINE Floats load_halves(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }

INLINE Floats load_bfloats(const void *from) {
  return (Floats)_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128(from)), 16);
}

INLINE void store_halves(void *to, Floats values) {
  _mm_storeu_si128(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

INLINE Floats in_line_order(Floats sums) {
  return _mm256_permutevar8x32_ps(sums, (Words)load(LANE_OF_LINE));
}

// Two byte lookups give 32 codes as bfloat16. The compiler shares them among a word's eight calls.
INLINE Floats decode(Words words, int code) {
  // Unpacking draws on half of the bytes, so each half first gets two bytes of every word.
  static const uint8_t halves[16] = {0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15};
  const Words bytes = _mm256_shuffle_epi8(words, repeat(halves));
  const Words codes = _mm256_srli_epi16(bytes, code % 2 * 4) & _mm256_set1_epi8(15);
  const Words low = _mm256_shuffle_epi8(repeat(CODE_LOW_BYTES), codes);
  const Words high = _mm256_shuffle_epi8(repeat(CODE_HIGH_BYTES), codes);
  const Words pairs = code & 4 ? _mm256_unpackhi_epi8(low, high) : _mm256_unpacklo_epi8(low, high);
  if (code & 2) return (Floats)(pairs & _mm256_set1_epi32(-65536));
  return (Floats)_mm256_slli_epi32(pairs, 16);
}

INLINE Words load_scale_bytes(const uint8_t *from) {
  return _mm256_broadcastq_epi64(_mm_loadl_epi64((void *)from));
}

INLINE Floats decode_scales(Words bytes, const void *places) {
  if (E4M3_SCALES) {
    const __m128i high = _mm_shuffle_epi8(_mm256_castsi256_si128(bytes), _mm_loadu_si128(places));
    return _mm256_cvtph_ps(_mm_srli_epi16(high, 1));
  }
  const Words high = _mm256_shuffle_epi8(bytes, (Words)load(places));
  return (Floats)_mm256_max_epi32(_mm256_srli_epi32(high, 1), _mm256_set1_epi32(1 << 22));
}

INLINE void add_totals(float *to, Floats a, Floats b, Floats c, Floats d) {
  const Floats all = _mm256_hadd_ps(_mm256_hadd_ps(a, b), _mm256_hadd_ps(c, d));
  const __m128 totals = _mm256_castps256_ps128(all) + _mm256_extractf128_ps(all, 1);
  _mm_storeu_ps(to, _mm_loadu_ps(to) + totals);
}
