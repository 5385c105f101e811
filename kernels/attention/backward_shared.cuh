// The shared memory of the sm90 backward kernel, through which its roles talk.
#pragma once

#include "attention/backward_parameters.h"
#include "attention/cell_walk.cuh"
#include "attention/values.cuh"
#include "tile/pipeline.cuh"
#include "tile/tile.cuh"

namespace treadle::attention {

/// One tile, as the scheduler describes it to the other warps.
struct alignas(16) BackwardWork {
  /// Blocks of columns are visited from `last_column` down to `column_begin`. There is always one.
  /// Under a plan they come through the ring of cells instead.
  i32 column_begin, last_column, column_end;
  /// Set in the work that follows the last tile. It has no rows, and lets the pipeline run out.
  i32 finished;
  Visibility visibility;
  i32 first_token;
  i32 batch, first_head, first_rows, second_rows;
  /// Elements to row 0 of the unit's first head.
  i64 streamed_qk_start, streamed_v_start, first_start, second_start, statistics_start;
  /// If the gradients go to parts in float32: where row 0 of the sequence would lie among their
  /// rows.
  i64 part_row;
  /// Only where tiles are cut.
  i32 is_part;
  /// For each consumer, the columns that all of its rows see.
  ColumnRange unmasked[3];
  /// What the scheduler needs while it walks a plan, and has no registers for.
  struct {
    i64 held_qk_start, held_v_start;
    i32 unit, rank;
    /// Where a packed sequence's queries start, and its rows.
    i32 first_query, first_row;
  } planned;
};
static_assert(sizeof(BackwardWork) <= kBackwardWorkBytes);

template <BackwardConfig kConfig>
struct BackwardShared {
  using Element = typename ScalarType<kConfig.score.element>::Type;
  using HeldQk = tile::SharedTile<Element, 64, kConfig.qk_depth()>;
  using HeldV = tile::SharedTile<Element, 64, kConfig.v_depth()>;
  using StreamedQk = tile::SharedTile<Element, kConfig.block, kConfig.qk_depth()>;
  using StreamedV = tile::SharedTile<Element, kConfig.block, kConfig.v_depth()>;
  using HeldRing = tile::Ring<kConfig.held_stages>;
  using StreamRing = tile::Ring<kConfig.stages>;
  using WorkRing = tile::Ring<kBackwardWorkStages>;
  template <bool kWholeWarp>
  using Cursor = CellCursor<kConfig.block, kConfig.consumers, kWholeWarp>;
  static constexpr BackwardSharedLayout kAt = shared_layout(kConfig);

  /// The columns of a stage, ordered so that four of a thread's are adjacent.
  struct alignas(16) Columns {
    float lse[kConfig.block];
    float delta[kConfig.block];
    DropoutRow dropout[kConfig.streams_dropout() ? kConfig.block : 1];

    static constexpr int place(int column) {
      return column / 16 * 16 + column % 8 / 2 * 4 + column / 8 % 2 * 2 + column % 2;
    }
  };

  static __forceinline__ u32 address(int offset) {
    return tile::shared_address(tile::shared_memory()) + offset;
  }

  static constexpr int row_group(int consumer) { return kConfig.split_roles ? 0 : consumer; }

  static __forceinline__ HeldQk held_qk(int consumer, int stage) {
    return {address(kAt.held) +
            (row_group(consumer) * kConfig.held_stages + stage) * kConfig.held_bytes()};
  }
  static __forceinline__ HeldV held_v(int consumer, int stage) {
    return {held_qk(consumer, stage).address + HeldQk::kBytes};
  }
  static __forceinline__ StreamedQk streamed_qk() { return {address(kAt.qk)}; }
  static __forceinline__ StreamedV streamed_v() { return {address(kAt.v)}; }
  static __forceinline__ Columns& columns(int stage) {
    return *reinterpret_cast<Columns*>(tile::shared_memory() + kAt.statistics +
                                       stage * kConfig.statistics_bytes());
  }
  static __forceinline__ BackwardWork& work(int stage) {
    return *reinterpret_cast<BackwardWork*>(tile::shared_memory() + kAt.work +
                                            stage * kBackwardWorkBytes);
  }

  static __forceinline__ HeldRing held_ring(int consumer) {
    return HeldRing{address(kAt.held_rings)}[consumer];
  }
  static __forceinline__ StreamRing qk_ring() { return {address(kAt.qk_ring)}; }
  static __forceinline__ StreamRing v_ring() { return {address(kAt.v_ring)}; }
  static __forceinline__ WorkRing work_ring() { return {address(kAt.work_ring)}; }
  static __forceinline__ u32 claim_barrier() { return address(kAt.claim_barrier); }
  static __forceinline__ CellRing<kConfig.consumers> cell_ring() {
    return {{address(kAt.cell_ring)}};
  }

  static __forceinline__ int pack_shift(const BackwardParameters& parameters) {
    return kConfig.by_keys ? 0 : parameters.pack_shift;
  }
  /// Steps for each block of columns.
  static __forceinline__ int streamed_heads(const BackwardParameters& parameters) {
    return kConfig.by_keys ? parameters.unit_heads : 1;
  }

  static __forceinline__ void initialise() {
    constexpr int kConsumerWarps = 4 * kConfig.consumers;
    constexpr int kStatisticsWarps = kConfig.streams_statistics() ? 1 : 0;
    for (int consumer = 0; consumer < kConfig.consumers; ++consumer) {
      held_ring(consumer).initialise(kConfig.sums_queries ? kConsumerWarps : 4);
    }
    qk_ring().initialise(kConsumerWarps, 1 + kStatisticsWarps);
    v_ring().initialise(kConsumerWarps);
    work_ring().initialise(kConsumerWarps + 2 + kStatisticsWarps);
    if constexpr (kConfig.planned()) cell_ring().initialise(kConsumerWarps + 2 + kStatisticsWarps);
    tile::mbarrier_init(claim_barrier(), 1);
    tile::fence_mbarrier_init();
  }
};

}  // namespace treadle::attention
