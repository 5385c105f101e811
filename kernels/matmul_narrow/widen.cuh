// Turns words of 4- and 8-bit weights into pairs of 16-bit values, exactly.
#pragma once

#include "matmul_narrow/parameters.h"
#include "tile/ptx/math.cuh"

namespace treadle::narrow {

template <bool kIsBFloat16>
struct HalfType {
  using Type = tile::Float16;
};
template <>
struct HalfType<true> {
  using Type = tile::BFloat16;
};

template <Config kConfig>
struct Widen {
  using Element = typename HalfType<kConfig.is_bfloat16>::Type;
  static constexpr int kPairs = kConfig.is_packed() ? 4 : 2;
  /// What the sums lack at the end. An E4M3 scale cannot carry all of an FP4 value's bias.
  static constexpr float kSumFactor = kConfig.scales == Scales::kE4M3 ? 0x1p7F : 1;

  /// The word that stands for a one-byte scale: a pair for weights, or a float for sums.
  static __forceinline__ u32 value_of_scale(u32 code) {
    if constexpr (kConfig.scales == Scales::kE4M3) {
      const u32 pair = tile::to_float16_pair<tile::Float8E4M3>(code);
      const float value = tile::to_float(tile::Float16{static_cast<tile::u16>(pair)}) *
                          (kConfig.is_bfloat16 ? 0x1p119F : 0x1p7F);
      return tile::pack<Element>(value, value);
    } else {
      const u32 bits = code << 23 | (code == 0 || code == 255 ? 1 << 22 : 0);
      if (!kConfig.scales_weights()) return bits;
      if (!kConfig.folds_bias()) return bits | bits >> 16;
      // A scale that is too large to take the bias is marked by its sign.
      return code <= 128 ? kBoth * (code + 126) << 7 : bits | bits >> 16 | kSigns;
    }
  }

  /// Pair j has weights j and j + 4 of a packed word, and otherwise 2j and 2j + 1. `scale` counts
  /// only if the kernel scales weights.
  template <bool kHasLargeScales>
  static __forceinline__ void weights(u32 (&pairs)[kPairs], u32 word, u32 scale) {
    if constexpr (kConfig.weights == Weights::kInt4) {
      // The value plus 8 goes in the mantissa of 128 or 1024.
      constexpr u32 kOffset = kBoth * (kConfig.is_bfloat16 ? 0x4308 : 0x6408);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        pairs[j] = add(tile::select_bits(kBoth * 15, (word ^ 0x88888888) >> 4 * j, kOffset),
                       kOffset | kSigns);
      }
    } else if constexpr (kConfig.weights == Weights::kE2M1) {
      spread_nibbles(pairs, word);
      scale_nibbles<kHasLargeScales>(pairs, scale);
    } else if constexpr (kConfig.weights == Weights::kInt8 || kConfig.weights == Weights::kUInt8) {
      pairs[0] = integers(word, 0x4140);
      pairs[1] = integers(word, 0x4342);
    } else {
      pairs[0] = float8s(word);
      pairs[1] = float8s(word >> 16);
    }
  }

  static __forceinline__ bool is_large(u32 scale) { return static_cast<i32>(scale) < 0; }

  /// Puts eight elements of A in the order of the weights' pairs.
  static __forceinline__ void follow_weights(u32* pairs, const u32 (&eight)[4]) {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      pairs[j] = kConfig.is_packed() ? tile::pick_bytes(eight[j / 2], eight[j / 2 + 2],
                                                        j % 2 == 0 ? 0x5410 : 0x7632)
                                     : eight[j];
    }
  }

 private:
  static constexpr u32 kBoth = 0x10001;
  /// 2^126 or 2^14.
  static constexpr u32 kNibbleBias = kBoth * (kConfig.is_bfloat16 ? 0x7e80 : 0x7400);
  static constexpr u32 kOne = kBoth * (kConfig.is_bfloat16 ? 0x3f80 : 0x3c00);
  static constexpr u32 kSigns = kBoth * 0x8000;

  static __forceinline__ u32 multiply(u32 a, u32 b) {
    return tile::multiply_add_pairs<Element>(a, b, kSigns);
  }
  static __forceinline__ u32 add(u32 a, u32 b) {
    return tile::multiply_add_pairs<Element>(a, kOne, b);
  }

  /// A nibble's exponent becomes the low bits of the wide one, which keeps 0.5 subnormal and gives
  /// the value over `kNibbleBias`. Two nibbles of each half get their signs in one instruction.
  static __forceinline__ void spread_nibbles(u32 (&pairs)[kPairs], u32 word) {
    constexpr int kLowestBit = kConfig.is_bfloat16 ? 6 : 9;
    constexpr u32 kKept = kSigns | kBoth * 7 << kLowestBit;
    // Neighbours in bfloat16. In float16 a magnitude would meet its neighbour's sign.
    constexpr int kApart = kConfig.is_bfloat16 ? 1 : 2;
    constexpr u32 kBothSigns = kSigns | kSigns >> 4 * kApart;
#pragma unroll
    for (int upper = 3; upper >= kApart; upper -= 3 - kApart) {
      const int shift = kLowestBit - 4 * upper;
      const u32 both = tile::select_bits(kBothSigns, word << (12 - 4 * upper),
                                         shift < 0 ? word >> -shift : word << shift);
      pairs[upper] = both & kKept;
      pairs[upper - kApart] = both << 4 * kApart & kKept;
    }
  }

  template <bool kHasLargeScales>
  static __forceinline__ void scale_nibbles(u32 (&pairs)[kPairs], u32 scale) {
#pragma unroll
    for (u32& pair : pairs) {
      if constexpr (kHasLargeScales) {
        pair = multiply(pair, is_large(scale) ? kNibbleBias : kOne);
        pair = multiply(pair, scale & ~kSigns);
      } else {
        if constexpr (kConfig.scales != Scales::kE4M3 && !kConfig.folds_bias())
          pair = multiply(pair, kNibbleBias);
        if constexpr (kConfig.scales_weights()) pair = multiply(pair, scale);
      }
    }
  }

  static __forceinline__ u32 float8s(u32 low_bytes) {
    const auto bytes = static_cast<tile::u16>(low_bytes);
    const u32 pair = kConfig.weights == Weights::kE4M3
                         ? tile::to_float16_pair<tile::Float8E4M3>(bytes)
                         : tile::to_float16_pair<tile::Float8E5M2>(bytes);
    if constexpr (!kConfig.is_bfloat16) return pair;
    const auto wide = [](u32 half) {
      return tile::bits_of(tile::to_float(tile::Float16{static_cast<tile::u16>(half)}));
    };
    return tile::pick_bytes(wide(pair), wide(pair >> 16), 0x7632);
  }

  /// Lays two bytes in the mantissas of a power of two, and takes that away.
  static __forceinline__ u32 integers(u32 word, u32 picks) {
    constexpr bool kIsSigned = kConfig.weights == Weights::kInt8;
    if constexpr (kConfig.is_bfloat16) {
      // Only seven bits fit beside 128. The eighth makes what is taken away 256.
      const u32 bytes = tile::pick_bytes(kIsSigned ? word : word ^ 0x80808080, 0x43, picks);
      const u32 value = tile::multiply_add_pairs<Element>(bytes & kBoth * 0xff80, kOne | kSigns,
                                                          bytes & kBoth * 0xff7f);
      return kIsSigned ? value : add(value, kBoth * 0x4300);
    } else {
      return add(tile::pick_bytes(kIsSigned ? word ^ 0x80808080 : word, 0x64, picks),
                 kBoth * (kIsSigned ? 0xe480 : 0xe400));
    }
  }
};

}  // namespace treadle::narrow
