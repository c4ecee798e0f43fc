// VPDPBUSD for a processor that lacks it: each 32-bit lane adds the products of the four unsigned
// bytes of `a` and the four signed bytes of `b`, and does not saturate.

#include <immintrin.h>
#include <stdint.h>

typedef int32_t Lanes __attribute__((vector_size(64)));
typedef uint32_t UnsignedLanes __attribute__((vector_size(64)));

static __attribute__((noinline)) __m512i dpbusd(__m512i sum, __m512i a, __m512i b) {
  UnsignedLanes total = (UnsignedLanes)sum;
  for (int byte = 0; byte < 4; byte++) {
    const Lanes unsigned_byte = (Lanes)((UnsignedLanes)a >> 8 * byte & 255);
    const Lanes signed_byte = (Lanes)((UnsignedLanes)b << (24 - 8 * byte)) >> 24;
    total += (UnsignedLanes)(unsigned_byte * signed_byte);
  }
  return (__m512i)total;
}

#undef _mm512_dpbusd_epi32
#define _mm512_dpbusd_epi32 dpbusd
