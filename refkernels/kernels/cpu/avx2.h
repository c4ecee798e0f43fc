// Vector operations for AVX2, with FMA and F16C. avx512.h says what each one does.

#include <immintrin.h>

typedef float Floats __attribute__((vector_size(32)));
typedef __m256i Words;

#define HOLD(vector) __asm__("" : "+x"(vector))

INLINE Floats load(const float *from) { return _mm256_loadu_ps(from); }
INLINE void store(float *to, Floats values) { _mm256_storeu_ps(to, values); }
INLINE Floats splat(float value) { return _mm256_set1_ps(value); }
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Words load_words(const uint8_t *from) { return _mm256_loadu_si256((const Words *)from); }

INLINE Floats load_halves(const void *from) {
  return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)from));
}

INLINE void store_halves(void *to, Floats values) {
  _mm_storeu_si128((__m128i *)to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

INLINE Words twice(const uint8_t table[16]) {
  return _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)table));
}

// Two byte lookups give 32 codes as bfloat16. The compiler shares them among a word's eight calls.
INLINE Floats decode(Words words, int code) {
  // Unpacking draws on half of the bytes, so each half first gets two bytes of every word.
  static const uint8_t halves[16] = {0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15};
  const Words bytes = _mm256_shuffle_epi8(words, twice(halves));
  const Words codes = _mm256_srli_epi16(bytes, code % 2 * 4) & _mm256_set1_epi8(15);
  const Words low = _mm256_shuffle_epi8(twice(CODE_LOW_BYTES), codes);
  const Words high = _mm256_shuffle_epi8(twice(CODE_HIGH_BYTES), codes);
  const Words pairs = code & 4 ? _mm256_unpackhi_epi8(low, high) : _mm256_unpacklo_epi8(low, high);
  if (code & 2) return (Floats)(pairs & _mm256_set1_epi32(-65536));
  return (Floats)_mm256_slli_epi32(pairs, 16);
}

INLINE Floats e4m3_scales(uint64_t stored) {
  const __m128i bytes = _mm_cvtsi32_si128(stored);
  const __m128i high = _mm_shuffle_epi8(bytes, _mm_loadu_si128((const __m128i *)SCALE_BYTES));
  return _mm256_cvtph_ps(_mm_srli_epi16(high, 1));
}

INLINE Floats e8m0_scales(uint64_t stored) {
  const Words high = _mm256_shuffle_epi8(_mm256_set1_epi16(stored), load_words(SCALE_BYTES));
  return (Floats)_mm256_max_epi32(_mm256_srli_epi32(high, 1), _mm256_set1_epi32(1 << 22));
}

INLINE void store_totals(float *to, Floats a, Floats b, Floats c, Floats d) {
  const Floats all = _mm256_hadd_ps(_mm256_hadd_ps(a, b), _mm256_hadd_ps(c, d));
  _mm_storeu_ps(to, _mm256_castps256_ps128(all) + _mm256_extractf128_ps(all, 1));
}

INLINE void transpose(Floats v[LANES]) {
  Floats t[LANES], u[LANES];
  UNROLL for (int i = 0; i < LANES; i += 2) {
    t[i] = _mm256_unpacklo_ps(v[i], v[i + 1]);
    t[i + 1] = _mm256_unpackhi_ps(v[i], v[i + 1]);
  }
  UNROLL for (int i = 0; i < LANES; i += 4) UNROLL for (int j = 0; j < 2; j++) {
    u[i + 2 * j] = _mm256_shuffle_ps(t[i + j], t[i + j + 2], 0x44);
    u[i + 2 * j + 1] = _mm256_shuffle_ps(t[i + j], t[i + j + 2], 0xEE);
  }
  UNROLL for (int j = 0; j < 4; j++) {
    v[j] = _mm256_permute2f128_ps(u[j], u[j + 4], 0x20);
    v[j + 4] = _mm256_permute2f128_ps(u[j], u[j + 4], 0x31);
  }
}
