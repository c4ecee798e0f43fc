// Wrappers for mbarriers (from sm_80), TMA (from sm_90) and wgmma (on sm_90a alone).

// ---- mbarriers. A phase ends when its arrivals, and the bytes that it expects, are all in. ----

__device__ void init_mbarrier(unsigned mbarrier, unsigned arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(mbarrier), "r"(arrivals) : "memory");
}

// TMA and wgmma reach shared memory by another path than ordinary accesses and cp.async do. This
// fence must stand between an ordinary access and a later one of theirs to the same bytes.
__device__ void publish_to_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Makes new mbarriers visible to TMA too. A barrier must follow.
__device__ void publish_mbarriers() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  publish_to_async_proxy();
#endif
}

__device__ void arrive(unsigned mbarrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(mbarrier) : "memory");
}

__device__ void arrive_expecting(unsigned mbarrier, unsigned bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(mbarrier), "r"(bytes)
               : "memory");
}

// Arrives once this thread's cp.async copies have landed.
__device__ void arrive_after_copies(unsigned mbarrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(mbarrier) : "memory");
}

// Returns once the current phase no longer has this parity. Before sm_90 a thread can only poll.
__device__ void wait_for_phase(unsigned mbarrier, unsigned parity) {
  asm volatile(
#if __CUDA_ARCH__ >= 900
      "{ .reg .pred done; WAIT: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
#else
      "{ .reg .pred done; WAIT: mbarrier.test_wait.parity.shared::cta.b64 done, [%0], %1;"
#endif
      "  @!done bra WAIT; }" ::"r"(mbarrier), "r"(parity)
      : "memory");
}

// ---- TMA ----

// True in one lane of a whole warp. Unlike a test of the lane, it tells the assembler so.
__device__ bool elect_one() {
  unsigned elected;
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xFFFFFFFF; selp.u32 %0, 1, 0, one; }" : "=r"(elected));
  return elected;
}

struct alignas(64) TensorMap {
  char opaque[128];
};

// What to load from, for a parameter that may be either. A map must stay where the launch put it.
__device__ const TensorMap* source_in(const TensorMap& map) { return &map; }
__device__ const char* source_in(const char* buffer) { return buffer; }

// Where a box starts, innermost dim first.
template <unsigned DIMS>
struct Corner {
  unsigned at[DIMS];
};

// On sm_120 a destination that may lie in another block of the cluster takes a slow path.
#if __CUDA_ARCH__ >= 1200
#define BOX_DESTINATION ".shared::cta"
#else
#define BOX_DESTINATION ".shared::cluster"
#endif

// Copies a box to shared memory, with zeros for what lies outside the tensor.
template <unsigned DIMS>
__device__ void load_box(unsigned to, const TensorMap& map, Corner<DIMS> c, unsigned mbarrier) {
#define LOAD(dims, corner, ...)                                                                  \
  asm volatile("cp.async.bulk.tensor." dims BOX_DESTINATION ".global.mbarrier::complete_tx::bytes" \
               " [%0], [%1, {%3, %4" corner "}], [%2];" ::"r"(to), "l"(&map), "r"(mbarrier),     \
               "r"(c.at[0]), __VA_ARGS__                                                         \
               : "memory")
  if constexpr (DIMS == 2) LOAD("2d", "", "r"(c.at[1]));
  if constexpr (DIMS == 3) LOAD("3d", ", %5", "r"(c.at[1]), "r"(c.at[2]));
  if constexpr (DIMS == 4) LOAD("4d", ", %5, %6", "r"(c.at[1]), "r"(c.at[2]), "r"(c.at[3]));
  if constexpr (DIMS == 5) {
    LOAD("5d", ", %5, %6, %7", "r"(c.at[1]), "r"(c.at[2]), "r"(c.at[3]), "r"(c.at[4]));
  }
#undef LOAD
}

// Starts to fetch a map, which TMA would otherwise miss in its cache at the first box.
__device__ void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// ---- Warpgroups ----

template <unsigned COUNT>
__device__ void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <unsigned COUNT>
__device__ void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <unsigned THREADS>
__device__ void sync_some_threads() {
  asm volatile("bar.sync 1, %0;" ::"n"(THREADS) : "memory");
}

// Names rows as long as a swizzle of 128, 64 or 32 bytes, with `octet_bytes` from eight to the next.
template <unsigned SWIZZLE_BYTES = 128>
__device__ unsigned long long descriptor(unsigned address, unsigned octet_bytes) {
  constexpr unsigned long long MODE = SWIZZLE_BYTES == 128 ? 1 : SWIZZLE_BYTES == 64 ? 2 : 3;
  return (address & 0x3FFFF) >> 4 | 1ull << 16 | 1ull * (octet_bytes >> 4) << 32 | MODE << 62;
}

__device__ unsigned long long advanced(unsigned long long descriptor, unsigned bytes) {
  return descriptor + (bytes >> 4);
}

__device__ void begin_wgmmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ void commit_wgmmas() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Until this covers a group, its sums, its A registers and its shared memory are not ours.
template <unsigned PENDING>
__device__ void wait_for_wgmmas() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// PTX names every register of an instruction, so each n has its own list. After the first four, the
// sums come four for each 8 of n, and F spells them as text or as operands.
#define SUMS_8(F)
#define SUMS_16(F) SUMS_8(F) F(4, 5, 6, 7)
#define SUMS_24(F) SUMS_16(F) F(8, 9, 10, 11)
#define SUMS_32(F) SUMS_24(F) F(12, 13, 14, 15)
#define SUMS_40(F) SUMS_32(F) F(16, 17, 18, 19)
#define SUMS_48(F) SUMS_40(F) F(20, 21, 22, 23)
#define SUMS_56(F) SUMS_48(F) F(24, 25, 26, 27)
#define SUMS_64(F) SUMS_56(F) F(28, 29, 30, 31)
#define SUMS_72(F) SUMS_64(F) F(32, 33, 34, 35)
#define SUMS_80(F) SUMS_72(F) F(36, 37, 38, 39)
#define SUMS_88(F) SUMS_80(F) F(40, 41, 42, 43)
#define SUMS_96(F) SUMS_88(F) F(44, 45, 46, 47)
#define SUMS_104(F) SUMS_96(F) F(48, 49, 50, 51)
#define SUMS_112(F) SUMS_104(F) F(52, 53, 54, 55)
#define SUMS_120(F) SUMS_112(F) F(56, 57, 58, 59)
#define SUMS_128(F) SUMS_120(F) F(60, 61, 62, 63)
#define AS_TEXT(i, j, k, l) ", %" #i ", %" #j ", %" #k ", %" #l
#define AS_OPERANDS(i, j, k, l) , "+f"(sum[i]), "+f"(sum[j]), "+f"(sum[k]), "+f"(sum[l])
#define WGMMA_OF(type, n, a_and_b, transposed)                                                   \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type                   \
               " {%0, %1, %2, %3" SUMS_##n(AS_TEXT) "}, " a_and_b ", 1, 1, 1, " #transposed ";"  \
               : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3]) SUMS_##n(AS_OPERANDS)    \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
#define WGMMA_IF(name, type, n, a_and_b)                                              \
  if constexpr (N == n && T == Type::name) {                                   \
    if constexpr (K_MAJOR) WGMMA_OF(type, n, a_and_b, 0);                             \
    else WGMMA_OF(type, n, a_and_b, 1);                                               \
  }
#define WGMMA(n, a_and_b) WGMMA_IF(float16, "f16", n, a_and_b) WGMMA_IF(bfloat16, "bf16", n, a_and_b)

// sum[64 x N] += a[64 x 16] * b[16 x N], across the warpgroup and asynchronously. A thread has N / 2
// of those sums. b's rows in shared memory run along k, or else along n.
template <Type T, unsigned N, bool K_MAJOR = true>
__device__ void wgmma_of_width(float* sum, const unsigned (&a)[4], unsigned long long b) {
  static_assert(N % 8 == 0 && 8 <= N && N <= 128);
  WGMMA(8, "{%4, %5, %6, %7}, %8")
  WGMMA(16, "{%8, %9, %10, %11}, %12")
  WGMMA(24, "{%12, %13, %14, %15}, %16")
  WGMMA(32, "{%16, %17, %18, %19}, %20")
  WGMMA(40, "{%20, %21, %22, %23}, %24")
  WGMMA(48, "{%24, %25, %26, %27}, %28")
  WGMMA(56, "{%28, %29, %30, %31}, %32")
  WGMMA(64, "{%32, %33, %34, %35}, %36")
  WGMMA(72, "{%36, %37, %38, %39}, %40")
  WGMMA(80, "{%40, %41, %42, %43}, %44")
  WGMMA(88, "{%44, %45, %46, %47}, %48")
  WGMMA(96, "{%48, %49, %50, %51}, %52")
  WGMMA(104, "{%52, %53, %54, %55}, %56")
  WGMMA(112, "{%56, %57, %58, %59}, %60")
  WGMMA(120, "{%60, %61, %62, %63}, %64")
  WGMMA(128, "{%64, %65, %66, %67}, %68")
}

template <Type T, bool K_MAJOR = true, unsigned SUMS>
__device__ void wgmma(float (&sum)[SUMS], const unsigned (&a)[4], unsigned long long b) {
  wgmma_of_width<T, 2 * SUMS, K_MAJOR>(sum, a, b);
}

// Two floats, rounded into the halves of a word.
template <Type T>
__device__ unsigned round_pair(float low, float high) {
  unsigned pair;
  if constexpr (T == Type::float16) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// Stores the transposes of four 8 x 8 matrices that a warp holds as it holds sums, a word of each
// in a lane. Lane 8 * i + r gives the address of row r of transpose i.
__device__ void store_matrices_transposed(unsigned row, Vector matrices) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(matrices.word[0]), "r"(matrices.word[1]), "r"(matrices.word[2]),
               "r"(matrices.word[3])
               : "memory");
}
