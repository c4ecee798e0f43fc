// NVFP4 to 16-bit floats and MXFP4 to bfloat16, exactly.
//
// A code's sign goes to bit 15 and its three other bits to the boundary of exponent and mantissa.
// That reads as the value times 2^-14 in float16, or 2^-126 in bfloat16. One multiplication by a
// scale that is too large to match gives value * scale / DECODE_FACTOR. The product has at most six
// significant bits, so nothing is rounded. It relies on subnormals, which the inline PTX keeps.
//
// MXFP4's scales span all of bfloat16 and leave no room for that, so it takes two multiplications.
//
// Blackwell converts NVFP4's codes and scales to float16 itself. That way is called NATIVE. It gives
// the values in their own order and at their true size.

enum class Code { e2m1, int4, int8 };
enum class Scale { ue4m3, ue8m0, f32 };

__device__ constexpr unsigned bits_of(Code code) { return code == Code::int8 ? 8 : 4; }

template <Scale S>
constexpr float DECODE_FACTOR = S == Scale::ue4m3 ? 128.0f : 1.0f;

// The scales of 32 codes, as a pair of equal factors for each 16 of them: two ue4m3 bytes, or one
// ue8m0, whose byte 0 is a subnormal.
template <Type T, Scale S>
__device__ void decode_scales(unsigned bytes, unsigned (&factor)[2]) {
  if constexpr (S == Scale::ue8m0) {
    factor[0] = factor[1] = max(bytes << 7, 0x40u) * 0x10001;
    return;
  }
  unsigned both = __byte_perm(bytes, 0, 0x4140);
  if constexpr (T == Type::float16) {
    both = multiply_pairs<T>(both << 7, 0x78007800);  // scale * 2^-8, times 2^15
  } else {
    both = multiply_pairs<T>(both << 4, 0x7B807B80);  // scale * 2^-120, times 2^120
    both = multiply_pairs<T>(both, 0x7B007B00);       // times 2^119
  }
  repeat_halves(both, factor[0], factor[1]);
}

// A word's eight codes as the pairs (0, 4), (1, 5), (2, 6), (3, 7). Neighbours would cost half as
// much again, so x is put in this order instead. With TRUE_FACTOR, `factor` is the scale itself.
template <Type T, bool TRUE_FACTOR>
__device__ void decode_word(unsigned codes, unsigned factor, unsigned (&pair)[4]) {
  if constexpr (T == Type::float16) {
    // With a code at bits 12..9, adding 0x7000 carries its sign up to bit 15.
    const unsigned even = codes & 0x0F0F0F0F, odd = codes & 0xF0F0F0F0, carry = 0x70007000;
    pair[0] = multiply_add<512>(even, carry);
    pair[1] = multiply_add<32>(odd, carry);
    pair[2] = multiply_add<2>(even, carry);
    pair[3] = (odd >> 3) + carry;
  } else {
    // Signs from one shift and magnitudes from another, for two pairs at a time.
    pair[1] = pick<0x88008800>(codes << 8, codes << 2);
    pair[3] = pick<0x88008800>(codes, codes >> 6);
    pair[0] = pair[1] << 4;
    pair[2] = pair[3] << 4;
  }
  constexpr unsigned SIGN_AND_MAGNITUDE = T == Type::float16 ? 0x8E008E00 : 0x81C081C0;
  constexpr unsigned RESTORE = T == Type::float16 ? 0x74007400 : 0x7E807E80;  // 2^14, 2^126
#pragma unroll
  for (unsigned& codes : pair) {
    codes &= SIGN_AND_MAGNITUDE;
    if constexpr (TRUE_FACTOR) codes = multiply_pairs<T>(codes, RESTORE);
    codes = multiply_pairs<T>(codes, factor);
  }
}

// Eight consecutive 16-bit values, in the order of `decode_word`.
__device__ Vector in_decoded_order(Vector v) {
  return {{low_halves(v.word[0], v.word[2]), high_halves(v.word[0], v.word[2]),
           low_halves(v.word[1], v.word[3]), high_halves(v.word[1], v.word[3])}};
}

// `decode_scales` and `decode_word` on Blackwell.
__device__ void convert_scales(unsigned bytes, unsigned (&factor)[2]) {
  unsigned both;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(both) : "h"((unsigned short)bytes));
  repeat_halves(both, factor[0], factor[1]);
}

__device__ void convert_word(unsigned codes, unsigned factor, unsigned (&pair)[4]) {
  asm("{ .reg .b8 a, b, c, d; mov.b32 {a, b, c, d}, %4;"
      "  cvt.rn.f16x2.e2m1x2 %0, a; cvt.rn.f16x2.e2m1x2 %1, b;"
      "  cvt.rn.f16x2.e2m1x2 %2, c; cvt.rn.f16x2.e2m1x2 %3, d; }"
      : "=r"(pair[0]), "=r"(pair[1]), "=r"(pair[2]), "=r"(pair[3])
      : "r"(codes));
#pragma unroll
  for (unsigned& values : pair) values = multiply_pairs<Type::float16>(values, factor);
}

// One pair of `decode_word` from each of four vectors of eight consecutive values.
__device__ Vector same_pair(const Vector (&values)[4], unsigned pair) {
  Vector pairs;
#pragma unroll
  for (unsigned i = 0; i < 4; ++i) pairs.word[i] = in_decoded_order(values[i]).word[pair];
  return pairs;
}

// The A operands of two tensor-core instructions, from one word of each of a tile's two strips.
template <Type T, Scale S, bool NATIVE = false>
__device__ void decode_a(const Vector (&codes)[2], const unsigned (&factor)[2][2], unsigned word,
                         unsigned (&a)[2][4]) {
#pragma unroll
  for (unsigned strip = 0; strip < 2; ++strip) {
    unsigned pair[4];
    const unsigned eight = codes[strip].word[word], scale = factor[strip][word / 2];
    if constexpr (NATIVE) convert_word(eight, scale, pair);
    else decode_word<T, S == Scale::ue8m0>(eight, scale, pair);
#pragma unroll
    for (unsigned i = 0; i < 4; ++i) a[i / 2][i % 2 * 2 + strip] = pair[i];
  }
}

template <bool DIVIDES>
__device__ float scaled(float value, float tensor_scale) {
  return DIVIDES ? value / tensor_scale : value * tensor_scale;
}

// ---- One value at a time, in float32. The same trick: place the bits, then mend the exponent. ----

// The lowest bits are the code.
template <Code C>
__device__ float code_value(unsigned code) {
  if constexpr (C != Code::e2m1) return int(code << 32 - bits_of(C)) >> 32 - bits_of(C);
  return multiply_floats(__uint_as_float((code & 8) << 28 | (code & 7) << 22), 0x1p126f);
}

template <Scale S>
__device__ unsigned load_scale_bits(const char* scales, long long i) {
  return S == Scale::f32 ? at<unsigned>(scales + i * sizeof(float)) : at<unsigned char>(scales + i);
}

template <Scale S = Scale::ue4m3>
__device__ float scale_value(unsigned bits) {
  if (S == Scale::ue4m3) return multiply_floats(__uint_as_float(bits << 20), 0x1p120f);
  return __uint_as_float(S == Scale::ue8m0 ? max(bits << 23, 1u << 22) : bits);
}

// COUNT codes under one scale. EXACT says that T holds the scale, and every product, unrounded.
template <Code C, Type T, unsigned COUNT, bool EXACT = false>
__device__ Run<COUNT * bytes_of(T)> decode_run(unsigned codes, float scale) {
  Run<COUNT * bytes_of(T)> run = {};
  if constexpr (EXACT && C == Code::e2m1 && COUNT == 8) {
    unsigned pair[4];
    put_float<T>(run, 0, scale);
    decode_word<T, true>(codes, low_halves(run.word[0], run.word[0]), pair);
    run = {{low_halves(pair[0], pair[1]), low_halves(pair[2], pair[3]),
            high_halves(pair[0], pair[1]), high_halves(pair[2], pair[3])}};
  } else {
#pragma unroll
    for (unsigned i = 0; i < COUNT; ++i) {
      put_float<T>(run, i, multiply_floats(code_value<C>(codes >> bits_of(C) * i), scale));
    }
  }
  return run;
}

// Codes are 0.5 apart up to 2, then 1 apart, then 2, so the code is the least of three roundings.
// Adding 2^23 rounds to the even integer and leaves it in the lowest bits.
__device__ unsigned nearest_code(float value) {
  constexpr float WHOLE = 0x1p23f;
  const float size = fabsf(value);
  const float fine = fminf(__fmaf_rn(size, 2.0f, WHOLE), __fadd_rn(size, WHOLE + 2));
  const float code = fminf(fine, fminf(__fmaf_rn(size, 0.5f, WHOLE + 4), WHOLE + 7));
  return __float_as_uint(code) & 7 | (value < 0.0f) << 3;
}

// The byte of a positive scale, from 2^-9 to 448.
__device__ unsigned nearest_scale(float value) {
  const float capped = fminf(fmaxf(value, 0x1p-9f), 448.0f);
  if (capped < 0x1p-6f) return __float_as_uint(__fmaf_rn(capped, 0x1p9f, 0x1p23f)) & 15;
  const unsigned bits = __float_as_uint(capped);
  return ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3);
}
