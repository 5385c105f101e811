// The emulator's version of kernels/tile/ptx/math.cuh.
#pragma once

#include "format_of.h"
#include "instructions.h"
#include "tile/scalars.h"

namespace treadle::tile {

inline float float_from_bits(u32 bits) { return __builtin_bit_cast(float, bits); }
inline u32 bits_of(float value) { return __builtin_bit_cast(u32, value); }
inline int count_set_bits(u32 bits) { return __builtin_popcount(bits); }
inline int count_leading_zeros(u32 bits) { return bits == 0 ? 32 : __builtin_clz(bits); }
inline u32 multiply_high(u32 a, u32 b) { return static_cast<u32>(u64{a} * b >> 32); }

inline float maximum(float a, float b) { return b > a || a != a ? b : a; }
inline float minimum(float a, float b) { return b < a || a != a ? b : a; }
inline float maximum_or_nan(float a, float b) {
  return a != a || b != b ? float_from_bits(0x7fffffff) : maximum(a, b);
}
inline float saturate(float x) { return minimum(maximum(x, 0), 1); }
inline float absolute(float x) { return __builtin_fabsf(x); }
inline float multiply_add(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline double multiply_add(double a, double b, double c) { return __builtin_fma(a, b, c); }

inline float flush_subnormal(float x) {
  return absolute(x) < __FLT_MIN__ ? __builtin_copysignf(0, x) : x;
}
inline float fast_exp2(float x) { return flush_subnormal(__builtin_exp2f(x)); }
inline float fast_log2(float x) { return __builtin_log2f(flush_subnormal(x)); }
inline float fast_reciprocal(float x) { return flush_subnormal(1 / flush_subnormal(x)); }
inline float fast_sqrt(float x) { return __builtin_sqrtf(flush_subnormal(x)); }
inline float fast_sin(float x) { return __builtin_sinf(x); }
inline float fast_cos(float x) { return __builtin_cosf(x); }
inline float fast_tanh(float x) { return __builtin_tanhf(x); }

template <class Element>
u32 pack(float low, float high) {
  constexpr emulator::Format kFormat = emulator::kFormatOf<Element>;
  return u32{emulator::narrow(kFormat, high)} << 16 | emulator::narrow(kFormat, low);
}

inline float to_float(BFloat16 x) { return float_from_bits(u32{x.bits} << 16); }
inline float to_float(Float16 x) { return emulator::widen(emulator::Format::kFloat16, x.bits); }

template <class Float8>
u32 to_float16_pair(u16 pair) {
  constexpr bool kFiveExponentBits = kSameType<Float8, Float8E5M2>;
  return pack<Float16>(emulator::widen_float8(kFiveExponentBits, pair & 0xff),
                       emulator::widen_float8(kFiveExponentBits, pair >> 8));
}

template <class Float8>
u16 pack_float8(float low, float high) {
  constexpr bool kFiveExponentBits = kSameType<Float8, Float8E5M2>;
  return emulator::narrow_float8(kFiveExponentBits, high) << 8 |
         emulator::narrow_float8(kFiveExponentBits, low);
}

inline u32 pick_bytes(u32 low, u32 high, u32 nibbles) {
  u32 picked = 0;
  for (int i = 0; i < 4; ++i) {
    picked |= static_cast<u32>((u64{high} << 32 | low) >> 8 * (nibbles >> 4 * i & 7) & 0xff)
              << 8 * i;
  }
  return picked;
}

inline u32 select_bits(u32 mask, u32 ones, u32 zeros) { return (ones & mask) | (zeros & ~mask); }

// Rounds through float32, which matters only on a near tie.
template <class Element>
u32 larger_magnitudes(u32 a, u32 b) {
  const auto half = [&](u32 mask) { return greater(a & mask, b & mask); };
  return half(0x7fff) | half(0x7fff0000) | ((a ^ b) & 0x80008000);
}

template <class Element>
u32 multiply_add_pairs(u32 a, u32 b, u32 c) {
  const auto half = [&](int shift) {
    const auto value = [shift](u32 pair) {
      return to_float(Element{static_cast<u16>(pair >> shift)});
    };
    return multiply_add(value(a), value(b), value(c));
  };
  return pack<Element>(half(0), half(16));
}

}  // namespace treadle::tile
