// Vector operations for AVX-512. avx2.h and neon.h define the same names.

#include <immintrin.h>

typedef float Floats __attribute__((vector_size(64)));
typedef __m512i Words;  // each lane holds eight codes, the first in its lowest bits

// Keep a vector in a register. GCC would otherwise load it again for each use.
#define HOLD(vector) __asm__("" : "+v"(vector))

INLINE Floats load(const float *from) { return _mm512_loadu_ps(from); }
INLINE void store(float *to, Floats values) { _mm512_storeu_ps(to, values); }
INLINE Floats splat(float value) { return _mm512_set1_ps(value); }
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Words load_words(const uint8_t *from) { return _mm512_loadu_si512(from); }

INLINE Floats load_halves(const void *from) {
  return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)from));
}

INLINE void store_halves(void *to, Floats values) {
  _mm256_storeu_si256((__m256i *)to, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

// The value of each lane's code number `code`. The lookup reads only an index's low four bits.
INLINE Floats decode(Words words, int code) {
  return _mm512_permutexvar_ps(_mm512_srli_epi32(words, 4 * code), load(CODE_VALUES));
}

// Each lane's scale over 256, from a step's bytes. SCALE_BYTES puts a lane's byte at the top of 16
// bits, and one bit lower it is that number as a float16, subnormals included.
INLINE Floats e4m3_scales(uint64_t stored) {
  const __m256i bytes = _mm256_set1_epi64x(stored);
  const __m256i places = _mm256_loadu_si256((const __m256i *)SCALE_BYTES);
  const __m256i high = _mm256_shuffle_epi8(bytes, places);
  return _mm512_cvtph_ps(_mm256_srli_epi16(high, 1));
}

// Each lane's scale. A byte is a float32's exponent, except that 0 stands for 2^-127.
INLINE Floats e8m0_scales(uint64_t stored) {
  const Words bytes = _mm512_set1_epi32(stored);
  const Words high = _mm512_shuffle_epi8(bytes, load_words(SCALE_BYTES));
  return (Floats)_mm512_max_epi32(_mm512_srli_epi32(high, 1), _mm512_set1_epi32(1 << 22));
}

// Write the sum of each of four vectors' lanes.
INLINE void store_totals(float *to, Floats a, Floats b, Floats c, Floats d) {
  const Floats ab = _mm512_unpacklo_ps(a, b) + _mm512_unpackhi_ps(a, b);
  const Floats cd = _mm512_unpacklo_ps(c, d) + _mm512_unpackhi_ps(c, d);
  const Floats all = _mm512_shuffle_ps(ab, cd, 0x44) + _mm512_shuffle_ps(ab, cd, 0xEE);
  const __m256 half = _mm512_castps512_ps256(all) + _mm512_extractf32x8_ps(all, 1);
  _mm_storeu_ps(to, _mm256_castps256_ps128(half) + _mm256_extractf128_ps(half, 1));
}

// Lane j of vector i changes places with lane i of vector j.
INLINE void transpose(Floats v[LANES]) {
  Floats t[LANES];
  UNROLL for (int i = 0; i < LANES; i += 2) {
    t[i] = _mm512_unpacklo_ps(v[i], v[i + 1]);
    t[i + 1] = _mm512_unpackhi_ps(v[i], v[i + 1]);
  }
  UNROLL for (int i = 0; i < LANES; i += 4) UNROLL for (int j = 0; j < 2; j++) {
    v[i + 2 * j] = _mm512_shuffle_ps(t[i + j], t[i + j + 2], 0x44);
    v[i + 2 * j + 1] = _mm512_shuffle_ps(t[i + j], t[i + j + 2], 0xEE);
  }
  UNROLL for (int i = 0; i < LANES; i += 8) UNROLL for (int j = i; j < i + 4; j++) {
    t[j] = _mm512_shuffle_f32x4(v[j], v[j + 4], 0x88);
    t[j + 4] = _mm512_shuffle_f32x4(v[j], v[j + 4], 0xDD);
  }
  UNROLL for (int j = 0; j < 8; j++) {
    v[j] = _mm512_shuffle_f32x4(t[j], t[j + 8], 0x88);
    v[j + 8] = _mm512_shuffle_f32x4(t[j], t[j + 8], 0xDD);
  }
}
