// The vector operations in which AVX-512 and AVX2 differ only by their width.

// Keep a vector in a register. GCC would otherwise load it again for each use.
#define HOLD(vector) __asm__ volatile("" : "+v"(vector))

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return MM(fmadd_ps)(a, b, c); }
INLINE Ints round_to_ints(Floats values) { return (Ints)MM(cvtps_epi32)(values); }

// In each quad, which is four lanes: two lanes of a, and then the same two of b.
INLINE Words low_lanes(Words a, Words b) { return MM(unpacklo_epi64)(a, b); }
INLINE Words high_lanes(Words a, Words b) { return MM(unpackhi_epi64)(a, b); }
INLINE Words even_lanes(Words a, Words b) {
  return (Words)MM(shuffle_ps)((Floats)a, (Floats)b, 0x88);
}
INLINE Words odd_lanes(Words a, Words b) {
  return (Words)MM(shuffle_ps)((Floats)a, (Floats)b, 0xDD);
}

// The codes in the low or the high nibbles, as bytes.
INLINE Words decode_bytes(Words words, int nibble) {
  const Words codes = MM(srli_epi16)(words, 4 * nibble) & MM(set1_epi8)(15);
  return MM(shuffle_epi8)(repeat(CODE_BYTES), codes);
}

// Add the products of a lane's four unsigned bytes of w and four signed bytes of x to its sum.
// Without VNNI the sum is two int16, which hold eight products of 24 x 128 each until `widen`.
#if HAS_DOT_PRODUCT
INLINE Words add_products(Words sum, Words w, Words x) { return MM(dpbusd_epi32)(sum, w, x); }
#else
INLINE Words add_products(Words sum, Words w, Words x) {
  return MM(add_epi16)(sum, MM(maddubs_epi16)(w, x));
}
INLINE Bits widen(Words sum) { return (Bits)MM(madd_epi16)(sum, MM(set1_epi16)(1)); }
#endif
