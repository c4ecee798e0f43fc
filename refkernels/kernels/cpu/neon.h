// Vector operations for NEON on 64-bit Arm. avx512.h says what each one does.

#include <arm_neon.h>

typedef float32x4_t Floats;
typedef uint8x16_t Words;

#define HOLD(vector) (void)(vector)

INLINE Floats load(const float *from) { return vld1q_f32(from); }
INLINE void store(float *to, Floats values) { vst1q_f32(to, values); }
INLINE Floats splat(float value) { return vdupq_n_f32(value); }
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Words load_words(const uint8_t *from) { return vld1q_u8(from); }

INLINE Floats load_halves(const void *from) {
  return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(from)));
}

INLINE void store_halves(void *to, Floats values) {
  vst1_u8(to, vreinterpret_u8_f16(vcvt_f16_f32(values)));
}

// Two byte lookups give 16 codes as bfloat16. The compiler shares them among a word's eight calls.
INLINE Floats decode(Words words, int code) {
  const Words codes = code & 1 ? vshrq_n_u8(words, 4) : vandq_u8(words, vdupq_n_u8(15));
  const Words low = vqtbl1q_u8(load_words(CODE_LOW_BYTES), codes);
  const Words high = vqtbl1q_u8(load_words(CODE_HIGH_BYTES), codes);
  const uint16x8_t pairs = (uint16x8_t)(code & 2 ? vtrn2q_u8(low, high) : vtrn1q_u8(low, high));
  return (Floats)(code & 4 ? vtrn2q_u16(vdupq_n_u16(0), pairs) : vtrn1q_u16(vdupq_n_u16(0), pairs));
}

INLINE Floats e4m3_scales(uint64_t stored) {
  const uint8x8_t high = vtbl1_u8(vcreate_u8(stored), vld1_u8(SCALE_BYTES));
  return vcvt_f32_f16(vreinterpret_f16_u16(vshr_n_u16((uint16x4_t)high, 1)));
}

INLINE Floats e8m0_scales(uint64_t stored) {
  const Words high = vqtbl1q_u8(vdupq_n_u8(stored), load_words(SCALE_BYTES));
  return (Floats)vmaxq_u32(vshrq_n_u32((uint32x4_t)high, 1), vdupq_n_u32(1 << 22));
}

INLINE void store_totals(float *to, Floats a, Floats b, Floats c, Floats d) {
  store(to, vpaddq_f32(vpaddq_f32(a, b), vpaddq_f32(c, d)));
}

INLINE void transpose(Floats v[LANES]) {
  const float32x4x2_t even = vzipq_f32(v[0], v[2]), odd = vzipq_f32(v[1], v[3]);
  UNROLL for (int i = 0; i < 2; i++) {
    v[2 * i] = vzip1q_f32(even.val[i], odd.val[i]);
    v[2 * i + 1] = vzip2q_f32(even.val[i], odd.val[i]);
  }
}
