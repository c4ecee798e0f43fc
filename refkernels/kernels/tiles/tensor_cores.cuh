// The inline PTX of ldmatrix, the block-scaled mma and wmma.

// Four 8 x 8 matrices of 16-bit values. Each lane gives the address of one row.
template <bool TRANSPOSED>
__device__ Vector load_matrices(unsigned from) {
  static constexpr char trans[] = ".trans", plain[] = "";
  Vector v;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4%5.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.word[0]), "=r"(v.word[1]), "=r"(v.word[2]), "=r"(v.word[3])
               : "r"(from), "C"(TRANSPOSED ? trans : plain)
               : "memory");
  return v;
}

// sum[16 x 8] += a[16 x 64] * b[64 x 8] on e2m1 codes, with a word of four ue4m3 scales for each.
// Of every four lanes, pair number A_GIVER gives a's scales, and lane number B_GIVER gives b's.
template <unsigned A_GIVER = 0, unsigned B_GIVER = 0>
__device__ void mma_block_scaled(float* sum, const Vector& a, unsigned a_scales, const unsigned* b,
                                 unsigned b_scales) {
  asm("mma.sync.aligned.m16n8k64.row.col.kind::mxf4nvf4.block_scale.scale_vec::4X"
      ".f32.e2m1.e2m1.f32.ue4m3 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}, "
      "%10, {0, %12}, %11, {0, %13};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "r"(b[0]), "r"(b[1]),
        "r"(a_scales), "r"(b_scales), "n"(A_GIVER), "n"(B_GIVER));
}

// ---- wmma on 16 x 16 x 16. A float16 operand takes eight registers, and a bfloat16 one four. ----

constexpr char WMMA_A[] = "a", WMMA_B[] = "b", WMMA_ROW[] = "row", WMMA_COL[] = "col";

#define EIGHT(kind, v) kind(v[0]), kind(v[1]), kind(v[2]), kind(v[3]), kind(v[4]), kind(v[5]), kind(v[6]), kind(v[7])
#define FOUR(kind, v) kind(v[0]), kind(v[1]), kind(v[2]), kind(v[3])

template <Type T, bool IS_A, bool ROW_MAJOR>
__device__ void wmma_load(unsigned (&to)[8], unsigned from, unsigned stride) {
  if constexpr (T == Type::float16) {
    asm volatile("wmma.load.%10.sync.aligned.%11.m16n16k16.shared.f16 {%0, %1, %2, %3, %4, %5, %6, %7}, [%8], %9;"
                 : EIGHT("=r", to)
                 : "r"(from), "r"(stride), "C"(IS_A ? WMMA_A : WMMA_B), "C"(ROW_MAJOR ? WMMA_ROW : WMMA_COL)
                 : "memory");
  } else {
    asm volatile("wmma.load.%6.sync.aligned.%7.m16n16k16.shared.bf16 {%0, %1, %2, %3}, [%4], %5;"
                 : FOUR("=r", to)
                 : "r"(from), "r"(stride), "C"(IS_A ? WMMA_A : WMMA_B), "C"(ROW_MAJOR ? WMMA_ROW : WMMA_COL)
                 : "memory");
  }
}

template <Type T, bool A_ROW_MAJOR, bool B_ROW_MAJOR>
__device__ void wmma(float (&sum)[8], const unsigned (&a)[8], const unsigned (&b)[8]) {
  constexpr const char *a_order = A_ROW_MAJOR ? WMMA_ROW : WMMA_COL, *b_order = B_ROW_MAJOR ? WMMA_ROW : WMMA_COL;
  if constexpr (T == Type::float16) {
    asm("wmma.mma.sync.aligned.%24.%25.m16n16k16.f32.f32 {%0, %1, %2, %3, %4, %5, %6, %7}, "
        "{%8, %9, %10, %11, %12, %13, %14, %15}, {%16, %17, %18, %19, %20, %21, %22, %23}, "
        "{%0, %1, %2, %3, %4, %5, %6, %7};"
        : EIGHT("+f", sum)
        : EIGHT("r", a), EIGHT("r", b), "C"(a_order), "C"(b_order));
  } else {
    asm("wmma.mma.sync.aligned.%16.%17.m16n16k16.f32.bf16.bf16.f32 {%0, %1, %2, %3, %4, %5, %6, %7}, "
        "{%8, %9, %10, %11}, {%12, %13, %14, %15}, {%0, %1, %2, %3, %4, %5, %6, %7};"
        : EIGHT("+f", sum)
        : FOUR("r", a), FOUR("r", b), "C"(a_order), "C"(b_order));
  }
}

// The sums as a row-major 16 x 16 matrix.
template <typename = void>
__device__ void wmma_store(unsigned to, const float (&sum)[8]) {
  asm volatile("wmma.store.d.sync.aligned.row.m16n16k16.shared.f32 [%0], {%1, %2, %3, %4, %5, %6, %7, %8}, 16;"
               ::"r"(to), EIGHT("f", sum) : "memory");
}

#undef EIGHT
#undef FOUR
