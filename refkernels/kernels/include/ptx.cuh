// Small named wrappers for the inline PTX. No CUDA header is needed, so NVRTC alone compiles
// the kernels, and 16-bit floats travel as raw bits, two to a word.

enum class Type { float16, bfloat16, float32, float64 };

__device__ constexpr unsigned bytes_of(Type type) {
  return type == Type::float64 ? 8 : type == Type::float32 ? 4 : 2;
}

// A thread's place in the launch. The prelude's index functions take it from here.
struct Thread {
  unsigned cluster, rank, warp, lane;
};

template <unsigned CLUSTER>
__device__ Thread this_thread() {
  return {blockIdx.x / CLUSTER, blockIdx.x % CLUSTER, threadIdx.x / 32, threadIdx.x % 32};
}

template <typename T>
__device__ T& at(char* address) {
  return *reinterpret_cast<T*>(address);
}

template <typename T>
__device__ T at(const char* address) {
  return *reinterpret_cast<const T*>(address);
}

// Keeps the compiler from moving a register's reads and writes past this point.
__device__ void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
__device__ void pin(unsigned long long& value) { asm volatile("" : "+l"(value)::"memory"); }
__device__ void pin(unsigned& value) { asm volatile("" : "+r"(value)::"memory"); }

template <typename T, unsigned N>
__device__ void pin(T (&values)[N]) {
#pragma unroll
  for (T& value : values) pin(value);
}

// The same value, as one that the compiler knows nothing of. It must keep that value in a register,
// and can work out nothing from it before this point.
__device__ unsigned opaque(unsigned value) {
  asm volatile("" : "+r"(value));
  return value;
}

__device__ const char* opaque(const char* address) {
  auto global = __cvta_generic_to_global(address);
  asm volatile("" : "+l"(global));
  return static_cast<const char*>(__cvta_global_to_generic(global));
}

// Bytes that move in one instruction.
template <unsigned BYTES>
struct alignas(BYTES) Run {
  unsigned word[BYTES / 4];
};

template <>
struct Run<2> {
  unsigned short word[1];
};

template <>
struct Run<1> {
  unsigned char word[1];
};

using Vector = Run<16>;

// ---- Bits and numbers ----

// The bits of `a` where MASK is set, and those of `b` elsewhere.
template <unsigned MASK>
__device__ unsigned pick(unsigned a, unsigned b) {
  unsigned d;
  asm("lop3.b32 %0, %1, %2, %3, 0xE4;" : "=r"(d) : "r"(a), "r"(b), "n"(MASK));
  return d;
}

// a * B + c as one instruction. Left to itself the compiler finds a longer way.
template <unsigned B>
__device__ unsigned multiply_add(unsigned a, unsigned c) {
  unsigned d;
  asm("mad.lo.u32 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "n"(B), "r"(c));
  return d;
}

// Float arithmetic that keeps subnormals, even where it is compiled with CuPy's `-ftz=true`.
__device__ float multiply_floats(float a, float b) {
  asm("mul.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

__device__ float add_floats(float a, float b) {
  asm("add.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

__device__ float fma_floats(float a, float b, float c) {
  asm("fma.rn.f32 %0, %1, %2, %0;" : "+f"(c) : "f"(a), "f"(b));
  return c;
}

__device__ double add_floats(double a, double b) { return a + b; }
__device__ double fma_floats(double a, double b, double c) { return fma(a, b, c); }

// Each half of a word, twice over. Written so, it costs nothing: an fma can read either half.
__device__ void repeat_halves(unsigned a, unsigned& low, unsigned& high) {
  asm("{ .reg .b16 l, h; mov.b32 {l, h}, %2; mov.b32 %0, {l, l}; mov.b32 %1, {h, h}; }"
      : "=r"(low), "=r"(high)
      : "r"(a));
}

__device__ unsigned low_halves(unsigned a, unsigned b) { return __byte_perm(a, b, 0x5410); }
__device__ unsigned high_halves(unsigned a, unsigned b) { return __byte_perm(a, b, 0x7632); }

// Two products at once, with subnormals kept. Adding -0 changes nothing, and sm_80 has a bfloat16
// fma but no bfloat16 mul.
template <Type T>
__device__ unsigned multiply_pairs(unsigned a, unsigned b) {
  unsigned d;
  if constexpr (T == Type::float16) {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(0x80008000));
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(0x80008000));
  }
  return d;
}

// Float number `i` of a run. Only float64 comes back wider than float32.
template <Type T, unsigned BYTES>
__device__ auto get_float(const Run<BYTES>& run, unsigned i) {
  if constexpr (T == Type::float64) {
    return __hiloint2double(run.word[2 * i + 1], run.word[2 * i]);
  } else if constexpr (T == Type::float32) {
    return __uint_as_float(run.word[i]);
  } else if constexpr (T == Type::bfloat16) {
    return __uint_as_float(unsigned(run.word[i / 2]) >> i % 2 * 16 << 16);
  } else {
    const unsigned short bits = run.word[i / 2] >> i % 2 * 16;
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
}

// Rounds a value into a run that starts as zeros.
template <Type T, unsigned BYTES, typename Value>
__device__ void put_float(Run<BYTES>& run, unsigned i, Value value) {
  if constexpr (T == Type::float64) {
    run.word[2 * i] = __double2loint(value), run.word[2 * i + 1] = __double2hiint(value);
  } else if constexpr (T == Type::float32) {
    run.word[i] = __float_as_uint(value);
  } else {
    unsigned short bits;
    if constexpr (T == Type::float16) {
      asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(float(value)));
    } else {
#if __CUDA_ARCH__ >= 800
      asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(float(value)));
#else
      const unsigned wide = __float_as_uint(value);
      bits = value != value ? 0x7FFF : (wide + 0x7FFF + (wide >> 16 & 1)) >> 16;
#endif
    }
    run.word[i / 2] |= unsigned(bits) << i % 2 * 16;
  }
}

// Two floats, rounded into the halves of a word, on any card.
template <Type T>
__device__ unsigned round_halves(float low, float high) {
  Run<4> pair = {};
  put_float<T>(pair, 0, low), put_float<T>(pair, 1, high);
  return pair.word[0];
}

template <Type T>
__device__ auto load_float(const char* address) {
  return get_float<T>(at<Run<bytes_of(T)>>(address), 0);
}

template <Type T, typename Value>
__device__ void store_float(char* address, Value value) {
  Run<bytes_of(T)> run = {};
  put_float<T>(run, 0, value);
  at<decltype(run)>(address) = run;
}

// An element of a product. Nothing is narrowed until this one rounding.
template <Type T, bool HAS_BIAS, bool ACCUMULATE, typename Value>
__device__ void write_output(char* address, Value value, Value bias) {
  if (HAS_BIAS) value += bias;
  if (ACCUMULATE) value += load_float<T>(address);
  store_float<T>(address, value);
}

// sum[16 x 8] += a[16 x 16] * b[16 x 8], across the warp.
template <Type T>
__device__ void mma(float* sum, const unsigned (&a)[4], unsigned b0, unsigned b1) {
#define MMA(type)                                                                       \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                    \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                 \
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])                          \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (T == Type::float16) {
    MMA("f16");
  } else {
    MMA("bf16");
  }
#undef MMA
}

// ---- Moving data. Shared memory goes by 32-bit addresses, which take constant offsets free. ----

__device__ char* shared_memory() {
  extern __shared__ __align__(1024) char shared[];
  return shared;
}

__device__ unsigned shared_start() { return unsigned(__cvta_generic_to_shared(shared_memory())); }

__device__ Vector load_shared_vector(unsigned from) {
  Vector v;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.word[0]), "=r"(v.word[1]), "=r"(v.word[2]), "=r"(v.word[3])
               : "r"(from)
               : "memory");
  return v;
}

template <unsigned BYTES>
__device__ unsigned load_shared_bytes(unsigned from) {
  unsigned bytes;
  asm volatile("ld.shared.u%2 %0, [%1];" : "=r"(bytes) : "r"(from), "n"(8 * BYTES) : "memory");
  return bytes;
}

__device__ void store_shared(unsigned to, Vector v) {
  asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(v.word[0]), "r"(v.word[1]),
               "r"(v.word[2]), "r"(v.word[3])
               : "memory");
}

__device__ void store_shared(unsigned to, float value) {
  asm volatile("st.shared.f32 [%0], %1;" ::"r"(to), "f"(value) : "memory");
}

template <unsigned BYTES>
__device__ void store_shared_bytes(unsigned to, unsigned bytes) {
  asm volatile("st.shared.u%2 [%0], %1;" ::"r"(to), "r"(bytes), "n"(8 * BYTES) : "memory");
}

// Fills piece number `piece` of a vector. Pieces must come in order.
template <unsigned BYTES>
__device__ void load_piece(Vector& to, unsigned piece, const char* from) {
  if constexpr (BYTES == 16) {
    to = at<Vector>(from);
  } else if constexpr (BYTES == 8) {
    const uint2 words = at<uint2>(from);
    to.word[2 * piece] = words.x;
    to.word[2 * piece + 1] = words.y;
  } else if constexpr (BYTES == 4) {
    to.word[piece] = at<unsigned>(from);
  } else {
    unsigned& word = to.word[piece / 2];
    word = piece % 2 ? low_halves(word, at<unsigned short>(from)) : at<unsigned short>(from);
  }
}

// Copies the first `bytes` of a vector from global to shared memory, and fills it up with zeros.
__device__ void start_vector_copy(unsigned to, const char* from, unsigned bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to),
               "l"(__cvta_generic_to_global(from)), "r"(bytes)
               : "memory");
}

// Copies global to shared memory, or writes zeros and reads nothing. The data may be used after
// `wait_for_copies`. The hardware has no asynchronous copy of under 4 bytes. PREFETCH asks L2 to
// fetch the 256 bytes around a vector.
template <unsigned BYTES, bool PREFETCH = false>
__device__ void start_copy(unsigned to, const char* from, bool inside) {
#define COPY(cache, hint)                                                                 \
  asm volatile("{ .reg .pred outside; setp.eq.u32 outside, %3, 0;"                        \
               "  cp.async." cache ".shared.global" hint " [%0], [%1], %2, outside; }"    \
               ::"r"(to), "l"(__cvta_generic_to_global(from)), "n"(BYTES), "r"(int(inside)) \
               : "memory")
  if constexpr (BYTES == 16 && PREFETCH) COPY("cg", ".L2::256B");
  else if constexpr (BYTES == 16) COPY("cg", "");
  else if constexpr (BYTES >= 4) COPY("ca", "");
  else store_shared_bytes<BYTES>(to, inside ? at<Run<BYTES>>(from).word[0] : 0);
#undef COPY
}

__device__ void prefetch_to_l2(const char* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address)));
}

// Closes a group of this thread's copies. An empty group counts too.
__device__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most the latest PENDING of this thread's groups are still in flight.
template <unsigned PENDING>
__device__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// ---- Between blocks, through global memory ----

// Moves 1 or 4 floats that another multiprocessor reads or wrote, so L1 has no use for them.
template <unsigned COUNT>
__device__ void store_past_l1(float* to, const float* from) {
  if constexpr (COUNT == 4) {
    asm volatile("st.global.cg.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(to)),
                 "f"(from[0]), "f"(from[1]), "f"(from[2]), "f"(from[3])
                 : "memory");
  } else {
    asm volatile("st.global.cg.f32 [%0], %1;" ::"l"(__cvta_generic_to_global(to)), "f"(*from)
                 : "memory");
  }
}

template <unsigned COUNT>
__device__ void load_past_l1(float* to, const float* from) {
  if constexpr (COUNT == 4) {
    asm volatile("ld.global.cg.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(to[0]), "=f"(to[1]), "=f"(to[2]), "=f"(to[3])
                 : "l"(__cvta_generic_to_global(from))
                 : "memory");
  } else {
    asm volatile("ld.global.cg.f32 %0, [%1];"
                 : "=f"(*to)
                 : "l"(__cvta_generic_to_global(from))
                 : "memory");
  }
}

// Returns a counter and adds one to it, or makes it zero if it was `most`. It releases earlier
// writes to the whole card, and acquires those that were released through the same counter.
__device__ unsigned count_and_wrap(unsigned* counter, unsigned most) {
  unsigned before;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(before)
               : "l"(__cvta_generic_to_global(counter)), "r"(most)
               : "memory");
  return before;
}
