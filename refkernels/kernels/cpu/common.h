// Macros, and the vector operations that C can say for any processor. The prelude comes first.

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define APART static __attribute__((noinline))  // so that its loops get all the registers
#define ALIGNED __attribute__((aligned(CACHE_LINE)))

// Unroll a loop whole, so that the arrays which it indexes can live in registers.
#ifdef __clang__
#define UNROLL _Pragma("clang loop unroll(full)")
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define UNROLL _Pragma("GCC unroll 32")
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (__typeof__(a)){__VA_ARGS__})
#endif

// Keep the loads that follow from moving up, to where there are no registers for their values.
#define LOAD_NO_EARLIER() __asm__ volatile("" ::: "memory")

enum { CACHE_LINE = 64 };

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
INLINE int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));
typedef float Unaligned __attribute__((vector_size(4 * LANES), aligned(1), may_alias));

INLINE Floats load(const void *from) { return *(const Unaligned *)from; }
INLINE void store(void *to, Floats values) { *(Unaligned *)to = values; }
INLINE Floats splat(float value) { return value - (Floats){0}; }
INLINE Bits splat_bits(uint32_t bits) { return bits + (Bits){0}; }
INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }
INLINE Floats magnitude(Floats values) { return (Floats)((Bits)values & 0x7FFFFFFF); }

INLINE Floats choose(Ints mask, Floats a, Floats b) {
  return (Floats)(((Ints)a & mask) | ((Ints)b & ~mask));
}
