// From a block's amax to its scale, and from a scaled value to its code. Host and device share
// this, so they give the same bits.
#pragma once

#include "pointwise/arithmetic.h"

namespace treadle::quantization {

using pointwise::Float8Bits;
using tile::i32;
using tile::i64;
using tile::kSameType;
using tile::u32;
using tile::u8;

/// Two to a byte. Any other type is one that `pointwise::Pack` takes.
struct Float4E2M1 {};
struct Int4 {};

enum class ScaleType { kFloat32, kE8M0, kE4M3, kFloat16, kBFloat16 };
enum class Rule { kNearest, kPowerOfTwo, kOcp };

struct Recipe {
  /// The largest value: 448, 57344 or 6.
  float top;
  /// float32, E8M0 by a rule that gives powers of two, or E4M3 by the nearest.
  ScaleType scale_type;
  Rule rule;
};

struct Scale {
  /// What is stored, in the low bits.
  u32 bits;
  /// Takes the block's elements to the range of the values.
  float multiplier;
};

constexpr float real(u32 bits) { return __builtin_bit_cast(float, bits); }
constexpr u32 word(float value) { return __builtin_bit_cast(u32, value); }

inline constexpr u32 kNaN = 0x7fc00000;
inline constexpr float kLargestFloat = 0x1.fffffep127F;

constexpr float widen_e8m0(u32 byte) {
  return real(byte == 0 ? 1U << 22 : byte == 255 ? kNaN : byte << 23);
}

/// Finite even for the smallest scale, and 0 for 0.
constexpr float multiplier_for(float scale) {
  return scale == 0 ? 0 : tile::lesser(1 / scale, kLargestFloat);
}

/// `amax` has the floor applied. If it is infinite or NaN, the scale is NaN. Only E4M3 scales have
/// a global one.
constexpr Scale scale_for(Recipe recipe, float amax, float global_scale = 1) {
  const bool is_finite = amax <= kLargestFloat;
  if (recipe.scale_type == ScaleType::kE4M3) {
    using E4M3 = Float8Bits<tile::Float8E4M3>;
    const u8 byte = E4M3::narrow(is_finite ? amax / (recipe.top * global_scale) : real(kNaN));
    return {byte, multiplier_for(E4M3::widen(byte) * global_scale)};
  }
  if (recipe.rule == Rule::kNearest) {
    const float scale = is_finite ? amax / recipe.top : real(kNaN);
    return {word(scale), multiplier_for(scale)};
  }
  // The difference of the exponents, and unless by the OCP's rule 1 more for a larger mantissa.
  const auto top = static_cast<i32>(word(recipe.top));
  const i32 bias = recipe.rule == Rule::kOcp ? top & ~0x7fffff : top - 0x7fffff;
  const i32 exponent =
      tile::greater((static_cast<i32>(word(amax) & 0x7fffffff) - bias) >> 23, -127);
  const u32 byte = is_finite ? exponent + 127 : 255;
  const float multiplier = real(is_finite ? (254 - byte) << 23 : kNaN);
  if (recipe.scale_type == ScaleType::kE8M0) return {byte, multiplier};
  return {amax == 0 ? 0 : word(widen_e8m0(byte)), multiplier};
}

/// Gives the block that holds the tensor's `amax` the largest E4M3 scale.
constexpr float global_scale_for(Recipe recipe, float amax) {
  const float scale = amax <= kLargestFloat ? amax / (448 * recipe.top) : real(kNaN);
  return scale == 0 ? 1 : scale;
}

/// The nearest even code. What is too large, or NaN, becomes 6. `lesser` must ignore a NaN.
template <class Lesser>
constexpr u32 narrow_e2m1(float value, const Lesser& lesser) {
  // The code is the least of three lines through the magnitudes. Adding 2^23 rounds each.
  constexpr float kWhole = 0x1p23F;
  const float size = real(word(value) & 0x7fffffff);
  const float code = lesser(lesser(size * 2 + kWhole, size + (kWhole + 2)),
                            lesser(size * 0.5F + (kWhole + 4), kWhole + 7));
  return (word(code) & 7) | (word(value) >> 28 & 8);
}

/// Of the code in the low four bits.
constexpr float widen_e2m1(u32 code) {
  const u32 size = code & 7;
  return real((size < 2 ? size * word(0.5F) : (size << 22) + word(0.5F)) | (code & 8) << 28);
}
constexpr float widen_int4(u32 code) {
  return static_cast<float>(static_cast<i32>(code << 28) >> 28);
}

inline constexpr int kHadamardSize = 16;

/// Element i is negated first if bit i of `signs` is set.
constexpr void rotate_by_hadamard(float* run, u32 signs) {
#pragma unroll
  for (int i = 0; i < kHadamardSize; ++i) run[i] *= (signs >> i & 1) != 0 ? -0.25F : 0.25F;
#pragma unroll
  for (int distance = 1; distance < kHadamardSize; distance *= 2) {
#pragma unroll
    for (int i = 0; i < kHadamardSize; ++i) {
      if ((i & distance) != 0) continue;
      const float other = run[i + distance];
      run[i + distance] = run[i] - other;
      run[i] += other;
    }
  }
}

/// Where a scale lies among tiles of 128 rows by 4. `columns` is a multiple of 4.
constexpr i64 swizzled_offset(u32 row, u32 column, i64 columns) {
  return (row & ~127U) * columns + (row % 32 * 16 + row / 32 % 4 * 4 + column % 4) +
         i64{column & ~3U} * 128;
}

}  // namespace treadle::quantization
