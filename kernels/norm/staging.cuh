// A unit's elements of one input on their way through shared memory.
#pragma once

#include "norm/bits.cuh"
#include "tile/ptx/copy.cuh"

namespace treadle::norm {

using pointwise::Operand;

/// Starts the copy. Bits come with the rest of their word, since a copy takes 4 bytes at least.
template <class A, class Elements, class Place>
__forceinline__ void start_copy(Elements& staged, const Operand* operands, const Place& place) {
  const Operand& operand = operands[A::kConfig.operand];
  const auto offset = place.template offset<A::kConfig>(operand);
  const tile::u32 to = tile::shared_address(&staged);
  if constexpr (pointwise::kIsBits<A>) {
    if (reinterpret_cast<tile::u64>(operand.address) % 4 == 0) {
      tile::copy_async<4>(to, static_cast<const tile::u32*>(operand.address) + (offset >> 5));
    } else {
      const tile::u32 byte = static_cast<const tile::u8*>(operand.address)[offset >> 3];
      staged.words[0] = byte << (offset & 24);
    }
  } else {
    const auto* const from = reinterpret_cast<tile::u8*>(&Elements::at(operand.address, offset));
#pragma unroll
    for (int byte = 0; byte < static_cast<int>(sizeof(Elements)); byte += 16) {
      tile::copy_async<tile::lesser<int>(sizeof(Elements), 16)>(to + byte, from + byte);
    }
  }
}

template <class A, class Elements, class Place>
__forceinline__ Elements copied(const Elements& staged, const Operand* operands,
                                const Place& place) {
  Elements elements = staged;
  if constexpr (pointwise::kIsBits<A>) {
    elements.words[0] >>= place.template offset<A::kConfig>(operands[A::kConfig.operand]) & 31;
  }
  return elements;
}

}  // namespace treadle::norm
