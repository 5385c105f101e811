// From a count of elements to coordinates in the loops, and from those to offsets.
#pragma once

#include "pointwise/parameters.h"
#include "tile/ptx/thread.cuh"

namespace treadle::pointwise {

template <bool kIsLarge>
struct IndexType {
  using Type = i32;
};
template <>
struct IndexType<true> {
  using Type = i64;
};

__forceinline__ i32 quotient(i32 number, const Extent& extent) {
  return extent.divisor.divide(number);
}
__forceinline__ i64 quotient(i64 number, const Extent& extent) { return number / extent.size; }

template <Config kConfig>
struct Position {
  using Index = typename IndexType<kConfig.is_large>::Type;
  static constexpr int kLoops = kConfig.kept_loops + kConfig.reduced_loops;
  static constexpr int kColumns = kConfig.columns_are_reduced ? kConfig.kept_loops : 0;

  /// Counts the kept elements.
  Index flat;
  Index at[kLoops];

  static __forceinline__ Position of_kept(const Nest& nest, Index flat) {
    Position position = {flat, {}};
    position.template spread<0, kConfig.kept_loops>(nest, flat);
    return position;
  }

  [[nodiscard]] __forceinline__ Position with_reduced(const Nest& nest, Index step) const {
    Position position = *this;
    position.template spread<kConfig.kept_loops, kLoops>(nest, step);
    return position;
  }

  /// Element `k` of the unit that starts here.
  [[nodiscard]] __forceinline__ Position element(const Nest& nest, int k) const {
    if constexpr (kConfig.straddles) {
      return of_kept(nest, flat + k);
    } else {
      Position position = *this;
      position.at[kColumns] += k;
      return position;
    }
  }

  template <AccessConfig kAccess>
  [[nodiscard]] __forceinline__ Index offset(const Operand& operand) const {
    Index sum = 0;
#pragma unroll
    for (int i = 0; i < kLoops; ++i) {
      if (kAccess.pattern == Pattern::kVector && i == kColumns) {
        sum += at[i];
      } else if ((kAccess.loop_mask >> i & 1) != 0) {
        sum += at[i] * static_cast<Index>(operand.strides[i]);
      }
    }
    return kAccess.pattern == Pattern::kLinear ? flat : sum;
  }

 private:
  template <int kFirst, int kEnd>
  __forceinline__ void spread(const Nest& nest, Index count) {
#pragma unroll
    for (int i = kFirst; i < kEnd; ++i) {
      const Index outer = i + 1 < kEnd ? quotient(count, nest.loops[i]) : 0;
      at[i] = count - outer * static_cast<Index>(nest.loops[i].size);
      count = outer;
    }
  }
};

/// Calls `body(block)` for this block's share of `nest.blocks`.
template <Config kConfig, class Body>
__forceinline__ void for_each_block(const Nest& nest, const Body& body) {
  if constexpr (kConfig.is_large) {
    for (i64 block = tile::block_index(); block < nest.blocks; block += tile::block_count()) {
      body(block);
    }
  } else {
    body(tile::block_index());
  }
}

}  // namespace treadle::pointwise
