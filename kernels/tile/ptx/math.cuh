// Single-instruction arithmetic and conversions.
#pragma once

#include "tile/scalars.h"

namespace treadle::tile {

__forceinline__ float float_from_bits(u32 bits) { return __uint_as_float(bits); }
__forceinline__ u32 bits_of(float value) { return __float_as_uint(value); }
__forceinline__ int count_set_bits(u32 bits) { return __popc(bits); }
__forceinline__ int count_leading_zeros(u32 bits) { return __clz(static_cast<int>(bits)); }
__forceinline__ u32 multiply_high(u32 a, u32 b) { return __umulhi(a, b); }

/// Ignores a NaN operand.
__forceinline__ float maximum(float a, float b) { return fmaxf(a, b); }
__forceinline__ float minimum(float a, float b) { return fminf(a, b); }
/// A NaN that it gives is positive.
__forceinline__ float maximum_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
/// To [0, 1], and NaN to 0.
__forceinline__ float saturate(float x) { return __saturatef(x); }
__forceinline__ float absolute(float x) { return fabsf(x); }
__forceinline__ float multiply_add(float a, float b, float c) { return __fmaf_rn(a, b, c); }
__forceinline__ double multiply_add(double a, double b, double c) { return __fma_rn(a, b, c); }

// Good to about 22 bits, with subnormals flushed to 0.
__forceinline__ float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
__forceinline__ float fast_log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
__forceinline__ float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
__forceinline__ float fast_sqrt(float x) {
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Within about 2^-21, plus 2^-23 of the argument.
__forceinline__ float fast_sin(float x) {
  asm("sin.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
__forceinline__ float fast_cos(float x) {
  asm("cos.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

/// Good to 11 bits.
__forceinline__ float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

/// Two values rounded to nearest even, `low` at the lower address.
template <class Element>
__forceinline__ u32 pack(float low, float high) {
  u32 pair;
  if constexpr (kSameType<Element, BFloat16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

__forceinline__ float to_float(BFloat16 x) { return float_from_bits(u32{x.bits} << 16); }
__forceinline__ float to_float(Float16 x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}

/// Two FP8 values as two float16, exactly. The low byte gives the low half.
template <class Float8>
__forceinline__ u32 to_float16_pair(u16 pair) {
#if __CUDA_ARCH__ < 890
  u32 wide = __byte_perm(pair, 0, 0x1404);
  if constexpr (kSameType<Float8, Float8E4M3>) {
    // Moved down a bit, a value is 2^-8 of itself. Only NaN carries into the exponent's top bit.
    const u32 size = wide >> 1 & 0x3f803f80;
    wide = (wide & 0x80008000) | size | ((size + 0x00800080) & 0x40004000);
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(wide) : "r"(0x5c005c00));
  }
#else
  u32 wide;
  if constexpr (kSameType<Float8, Float8E4M3>) {
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(wide) : "h"(pair));
  } else {
    asm("cvt.rn.f16x2.e5m2x2 %0, %1;" : "=r"(wide) : "h"(pair));
  }
#endif
  return wide;
}

/// Two values rounded to the nearest even FP8, `low` in the low byte. What is too large, infinity
/// included, becomes the largest finite value.
template <class Float8>
__forceinline__ u16 pack_float8(float low, float high) {
  u16 pair;
  if constexpr (kSameType<Float8, Float8E4M3>) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

/// Byte i of the result is the one, of the eight in `low` and `high`, that nibble i names.
__forceinline__ u32 pick_bytes(u32 low, u32 high, u32 nibbles) {
  return __byte_perm(low, high, nibbles);
}

/// The bits of `ones` where `mask` has a 1, and else those of `zeros`. Written with operators, it
/// is merged with later masks into more instructions.
__forceinline__ u32 select_bits(u32 mask, u32 ones, u32 zeros) {
  u32 bits;
  asm("lop3.b32 %0, %1, %2, %3, 0xe4;" : "=r"(bits) : "r"(ones), "r"(zeros), "r"(mask));
  return bits;
}

/// In each 16-bit half the larger magnitude, or NaN, with any sign.
template <class Element>
__forceinline__ u32 larger_magnitudes(u32 a, u32 b) {
#if __CUDA_ARCH__ < 860
  return __vmaxu2(a & 0x7fff7fff, b & 0x7fff7fff);
#else
  if constexpr (kSameType<Element, BFloat16>) {
    asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else {
    asm("max.NaN.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  }
  return a;
#endif
}

/// `a * b + c` in each 16-bit half, rounded once. Subnormals are kept.
template <class Element>
__forceinline__ u32 multiply_add_pairs(u32 a, u32 b, u32 c) {
  u32 pair;
  if constexpr (kSameType<Element, BFloat16>) {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  }
  return pair;
}

}  // namespace treadle::tile
