// Vector operations for NEON on 64-bit Arm, with or without its dot products. avx512.h and x86.h
// say what each one does.

#include <arm_neon.h>

typedef uint8x16_t Words;

#define HOLD(vector) (void)(vector)

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Ints round_to_ints(Floats values) { return vcvtnq_s32_f32(values); }
INLINE bool any(Ints mask) { return vmaxvq_u32((uint32x4_t)mask); }
INLINE Words splat_pair(uint64_t pair) { return (Words)vdupq_n_u64(pair); }

INLINE Floats load_halves(const void *from) {
  return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(from)));
}

INLINE Floats load_bfloats(const void *from) {
  return (Floats)vshll_n_u16(vreinterpret_u16_u8(vld1_u8(from)), 16);
}

INLINE void store_halves(void *to, Floats values) {
  vst1_u8(to, vreinterpret_u8_f16(vcvt_f16_f32(values)));
}

INLINE Words low_lanes(Words a, Words b) { return (Words)vzip1q_s64((int64x2_t)a, (int64x2_t)b); }
INLINE Words high_lanes(Words a, Words b) { return (Words)vzip2q_s64((int64x2_t)a, (int64x2_t)b); }
INLINE Words even_lanes(Words a, Words b) { return (Words)vuzp1q_s32((Ints)a, (Ints)b); }
INLINE Words odd_lanes(Words a, Words b) { return (Words)vuzp2q_s32((Ints)a, (Ints)b); }

INLINE Floats in_line_order(Floats sums) { return sums; }  // one quad holds its lines in order

// Two byte lookups give 16 codes as bfloat16. The compiler shares them among a word's eight calls.
INLINE Floats decode(Words words, int code) {
  const Words codes = code & 1 ? vshrq_n_u8(words, 4) : vandq_u8(words, vdupq_n_u8(15));
  const Words low = vqtbl1q_u8((Words)load(CODE_LOW_BYTES), codes);
  const Words high = vqtbl1q_u8((Words)load(CODE_HIGH_BYTES), codes);
  const uint16x8_t pairs = (uint16x8_t)(code & 2 ? vtrn2q_u8(low, high) : vtrn1q_u8(low, high));
  return (Floats)(code & 4 ? vtrn2q_u16(vdupq_n_u16(0), pairs) : vtrn1q_u16(vdupq_n_u16(0), pairs));
}

INLINE Words decode_bytes(Words words, int nibble) {
  const Words codes = nibble ? vshrq_n_u8(words, 4) : vandq_u8(words, vdupq_n_u8(15));
  return vqtbl1q_u8((Words)load(CODE_BYTES), codes);
}

INLINE Words load_scale_bytes(const uint8_t *from) {
  int32_t bytes;
  memcpy(&bytes, from, sizeof bytes);
  return (Words)splat_bits(bytes);
}

INLINE Floats decode_scales(Words bytes, const void *places) {
  const Words high = vqtbl1q_u8(bytes, (Words)load(places));
  if (E4M3_SCALES)
    return vcvt_f32_f16(vreinterpret_f16_u16(vshr_n_u16(vget_low_u16((uint16x8_t)high), 1)));
  return (Floats)vmaxq_u32(vshrq_n_u32((uint32x4_t)high, 1), vdupq_n_u32(1 << 22));
}

#if HAS_DOT_PRODUCT  // here the bytes of w are signed
INLINE Words add_products(Words sum, Words w, Words x) {
  return (Words)vdotq_s32((Ints)sum, (int8x16_t)w, (int8x16_t)x);
}
#endif

INLINE void add_totals(float *to, Floats a, Floats b, Floats c, Floats d) {
  store(to, load(to) + vpaddq_f32(vpaddq_f32(a, b), vpaddq_f32(c, d)));
}
