// Vector operations for AVX-512. x86.h has the rest, and avx2.h and neon.h define the same names.

#include <immintrin.h>

#define MM(name) _mm512_##name
typedef __m512i Words;  // each lane holds eight codes, the first in its lowest bits, or four bytes

INLINE bool any(Ints mask) { return _mm512_test_epi32_mask((Words)mask, (Words)mask); }
INLINE Words splat_pair(uint64_t pair) { return _mm512_set1_epi64(pair); }
INLINE Words repeat(const void *table) { return _mm512_broadcast_i32x4(_mm_loadu_si128(table)); }
INLINE Floats load_halves(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }

INLINE Floats load_bfloats(const void *from) {
  return (Floats)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)), 16);
}

INLINE void store_halves(void *to, Floats values) {
  _mm256_storeu_si256(to, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

// Move each line's sum from the lane that `load_step` gave it to the lane of its number.
INLINE Floats in_line_order(Floats sums) {
  return _mm512_permutexvar_ps((Words)load(LANE_OF_LINE), sums);
}

// The value of each lane's code number `code`. The lookup reads only an index's low four bits.
INLINE Floats decode(Words words, int code) {
  return _mm512_permutexvar_ps(_mm512_srli_epi32(words, 4 * code), load(CODE_VALUES));
}

// The scale bytes of a vector's lines, in every 128 bits.
INLINE Words load_scale_bytes(const uint8_t *from) { return repeat(from); }

// Each lane's scale, from the byte that `places` moves to the top of its 16 or 32 bits. One bit
// lower, an E4M3 byte is a float16 of a 256th of its value, subnormals included. An E8M0 byte is
// then a float32's exponent, except that 0 stands for 2^-127.
INLINE Floats decode_scales(Words bytes, const void *places) {
  if (E4M3_SCALES) {
    const __m256i half = _mm512_castsi512_si256(bytes);
    const __m256i high = _mm256_shuffle_epi8(half, _mm256_loadu_si256(places));
    return _mm512_cvtph_ps(_mm256_srli_epi16(high, 1));
  }
  const Words high = _mm512_shuffle_epi8(bytes, (Words)load(places));
  return (Floats)_mm512_max_epi32(_mm512_srli_epi32(high, 1), _mm512_set1_epi32(1 << 22));
}

// Add the sum of each of four vectors' lanes to four floats.
INLINE void add_totals(float *to, Floats a, Floats b, Floats c, Floats d) {
  const Floats ab = _mm512_unpacklo_ps(a, b) + _mm512_unpackhi_ps(a, b);
  const Floats cd = _mm512_unpacklo_ps(c, d) + _mm512_unpackhi_ps(c, d);
  const Floats all = _mm512_shuffle_ps(ab, cd, 0x44) + _mm512_shuffle_ps(ab, cd, 0xEE);
  const __m256 half = _mm512_castps512_ps256(all) + _mm512_extractf32x8_ps(all, 1);
  const __m128 totals = _mm256_castps256_ps128(half) + _mm256_extractf128_ps(half, 1);
  _mm_storeu_ps(to, _mm_loadu_ps(to) + totals);
}
