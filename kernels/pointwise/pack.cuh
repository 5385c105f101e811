// Adjacent elements of any type, moved by the widest accesses that their size allows.
#pragma once

#include "pointwise/functions.cuh"

namespace treadle::pointwise {

template <int kBytes>
constexpr auto unsigned_value() {
  if constexpr (kBytes == 8) {
    return u64{};
  } else if constexpr (kBytes == 4) {
    return u32{};
  } else if constexpr (kBytes == 2) {
    return u16{};
  } else {
    return u8{};
  }
}

/// `kWidth` is a power of two. Whole words keep narrow elements from taking a register each.
template <class Stored, int kWidth>
struct alignas(tile::lesser<int>(sizeof(Stored) * kWidth, 16)) Pack {
  static constexpr int kBytes = sizeof(Stored);
  static constexpr int kPerWord = tile::clamp(4 / kBytes, 1, kWidth);
  using Word = decltype(unsigned_value<kPerWord * kBytes>());

  Word words[kWidth / kPerWord];

  [[nodiscard]] __forceinline__ Held<Stored> value(int i) const {
    if constexpr (__is_class(Stored) && kBytes == 1 && kWidth > 1 && kConvertsFloat8) {
      // One conversion serves both elements of a pair.
      const auto pair = static_cast<u16>(words[i / kPerWord] >> (i % kPerWord & 2) * 8);
      return from_bits<tile::Float16>(tile::to_float16_pair<Stored>(pair) >> i % 2 * 16);
    } else {
      return from_bits<Stored>(words[i / kPerWord] >> i % kPerWord * 8 * kBytes);
    }
  }

  static __forceinline__ Pack of(const Held<Stored>* values) {
    Pack pack = {};
    constexpr bool kInPairs = __is_class(Stored) && kWidth > 1;
#pragma unroll
    for (int i = 0; i < kWidth; i += kInPairs ? 2 : 1) {
      const int shift = i % kPerWord * 8 * kBytes;
      if constexpr (kInPairs) {
        pack.words[i / kPerWord] |= narrow_pair<Stored>(values[i], values[i + 1]) << shift;
      } else {
        pack.words[i / kPerWord] |= to_bits<Stored>(values[i]) << shift;
      }
    }
    return pack;
  }

  /// The pack that starts `offset` elements past `base`.
  template <class Index>
  static __forceinline__ Pack& at(void* base, Index offset) {
    return *reinterpret_cast<Pack*>(static_cast<Stored*>(base) + offset);
  }
};

}  // namespace treadle::pointwise
