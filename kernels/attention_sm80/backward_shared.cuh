// The shared memory of the sm80 backward kernel.
#pragma once

#include "attention/backward_work.cuh"
#include "attention/values.cuh"
#include "attention_sm80/backward_config.h"
#include "attention_sm80/copies.cuh"

namespace treadle::attention::sm80_backward {

/// Its `unmasked` is not used, since each warp finds its own.
struct Work : BackwardWork {
  CellRows cells;
  DetailStart detail;
  /// The block's tiles so far, and how far it has come through the table.
  u32 rounds;
  i32 entry;
};
static_assert(sizeof(Work) <= kWorkBytes);

/// A block of streamed rows, of one head of the unit. A tile's steps end with a negative column.
struct Step {
  int column, head;
};

template <Config kConfig>
struct Shared {
  using Element = typename ScalarType<kConfig.score.element>::Type;
  template <int kRows, int kSize>
  using Tile = RowTile<Element, kRows, kSize>;
  static constexpr SharedLayout kAt = shared_layout(kConfig);

  static __forceinline__ u32 address(int offset) {
    return tile::shared_address(tile::shared_memory()) + offset;
  }

  static __forceinline__ auto held_qk() {
    return Tile<kConfig.rows, kConfig.qk_size>{address(kAt.held_qk)};
  }
  static __forceinline__ auto held_v() {
    return Tile<kConfig.rows, kConfig.v_size>{address(kAt.held_v)};
  }
  static __forceinline__ auto streamed_qk(int stage) {
    return Tile<kConfig.block, kConfig.qk_size>{address(kAt.qk)}[stage];
  }
  static __forceinline__ auto streamed_v(int stage) {
    return Tile<kConfig.block, kConfig.v_size>{address(kAt.v)}[stage];
  }
  /// dS, and by keys P to the right of it.
  static __forceinline__ auto terms() {
    return Tile<kConfig.rows, 2 * kConfig.block>{address(kAt.terms)};
  }

  /// Of a stage's queries, or by queries of the tile's.
  struct alignas(16) Queries {
    static constexpr int kCount = tile::greater(kConfig.queries(), 1);
    float lse[kCount], delta[kCount];
    DropoutRow dropout[kConfig.score.dropout ? kCount : 1];

    /// By keys, the four that a thread has of each 16 are adjacent.
    static constexpr u32 place(u32 query) {
      if (!kConfig.by_keys) return query;
      return (query & ~14U) | (query & 6) << 1 | (query & 8) >> 2;
    }
  };
  static __forceinline__ Queries& queries(int stage) {
    return *reinterpret_cast<Queries*>(tile::shared_memory() + kAt.queries +
                                       (kConfig.by_keys ? stage * kConfig.query_bytes() : 0));
  }
  static __forceinline__ Work& work(int slot) {
    return *reinterpret_cast<Work*>(tile::shared_memory() + kAt.work + slot * kWorkBytes);
  }

  static __forceinline__ int pack_shift(const Parameters& p) {
    return kConfig.by_keys ? 0 : p.pack_shift;
  }
};

}  // namespace treadle::attention::sm80_backward
