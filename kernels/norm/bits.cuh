// Tensors of flags that take one bit each, the first in the lowest bit of a byte.
#pragma once

#include "pointwise/unit.cuh"

namespace treadle::pointwise {

struct Bit {};

/// A unit lies within one byte, and one that is stored fills it.
template <int kWidth>
struct Pack<Bit, kWidth> {
  using Word = u32;

  struct Reference {
    u8* byte;
    int shift;

    __forceinline__ operator Pack() const { return {{u32{*byte} >> shift}}; }
    __forceinline__ void operator=(const Pack& pack) const {
      static_assert(kWidth == 8);
      *byte = static_cast<u8>(pack.words[0]);
    }
  };

  Word words[1];

  [[nodiscard]] __forceinline__ bool value(int i) const {
    u32 bit = words[0] & 1U << i;
    // Or the compiler shifts each bit down before it tests it.
    tile::make_opaque(bit);
    return bit != 0;
  }

  static __forceinline__ Pack of(const bool* values) {
    Pack pack = {};
#pragma unroll
    for (int i = 0; i < kWidth; ++i) pack.words[0] |= values[i] ? 1U << i : 0;
    return pack;
  }

  template <class Index>
  static __forceinline__ Reference at(void* base, Index offset) {
    return {static_cast<u8*>(base) + (offset >> 3), static_cast<int>(offset) & 7 & -kWidth};
  }
};

template <class A>
inline constexpr bool kIsBits = tile::kSameType<typename A::Stored, Bit>;

/// The Program, with bits for the operands that have theirs set in `kOperands`.
template <class Program, u64 kOperands>
struct WithBits : Program {
  template <class A>
  static constexpr auto changed(A access) {
    if constexpr ((kOperands >> A::kConfig.operand & 1) != 0) {
      return Access<Bit, typename A::Value, A::kConfig>{};
    } else {
      return access;
    }
  }
  template <class... As>
  static constexpr auto all_changed(List<As...> /*accesses*/) {
    return List<decltype(changed(As{}))...>{};
  }

  using Inputs = decltype(all_changed(typename Program::Inputs{}));
  using Outputs = decltype(all_changed(typename Program::Outputs{}));
};

}  // namespace treadle::pointwise
