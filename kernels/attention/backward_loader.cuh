// The warps that stream a pass's two tensors and, by keys, the statistics of their queries.
//
// A step also uses the stages of the step before, so each ring starts with a blank stage.
#pragma once

#include "attention/backward_shared.cuh"
#include "attention/softmax.cuh"
#include "attention/tile_source.cuh"
#include "tile/row_window.cuh"

namespace treadle::attention {

/// Calls `fill(work, column, head, position)` for each step. Under a plan, the one caller with
/// `kClaims` also tells the scheduler when to claim the next tile.
template <BackwardConfig kConfig, bool kWholeWarp, bool kClaims = false, class Fill>
__forceinline__ void for_each_step(const BackwardParameters& parameters,
                                   typename BackwardShared<kConfig>::StreamRing ring, Fill fill) {
  using Shared = BackwardShared<kConfig>;
  const auto once = [](auto action) {
    if constexpr (kWholeWarp) tile::sync_warp();
    if (!kWholeWarp || tile::lane_index() == 0) action();
  };
  typename Shared::StreamRing::Position at;
  once([&] { ring.pass(at); });
  at.advance();
  [[maybe_unused]] typename Shared::template Cursor<kWholeWarp> cursor;
  for (typename Shared::WorkRing::Position work_at;; work_at.advance()) {
    Shared::work_ring().wait_full(work_at);
    const BackwardWork& work = Shared::work(work_at.stage);
    if (work.finished) return;
    const auto fill_block = [&](int column) {
#pragma unroll 1
      for (int head = 0; head < Shared::streamed_heads(parameters); ++head, at.advance()) {
        fill(work, column, head, at);
      }
    };
    if constexpr (kConfig.planned()) {
#pragma unroll 1
      for (int column = cursor.start(Shared::cell_ring()); column >= 0;
           column = cursor.next(Shared::cell_ring(), column)) {
        // The scheduler reads the next tile's map too, so it starts sooner.
        if (kClaims &&
            cursor.nears_end(column, kClaimLead + 2, Shared::streamed_heads(parameters))) {
          tile::mbarrier_arrive(Shared::claim_barrier());
        }
        fill_block(column);
      }
    } else {
#pragma unroll 1
      for (int column = work.last_column; column >= work.column_begin; column -= kConfig.block) {
        fill_block(column);
      }
    }
    once([&] { tile::mbarrier_arrive(Shared::work_ring().empty(work_at)); });
  }
}

/// One thread.
template <BackwardConfig kConfig, bool kValues, class Tile>
__forceinline__ void stream_tensor(const BackwardParameters& parameters, Tile stages) {
  using Shared = BackwardShared<kConfig>;
  const auto ring = kValues ? Shared::v_ring() : Shared::qk_ring();
  const tile::TensorMap& map = kValues ? parameters.streamed_v_map : parameters.streamed_qk_map;
  const TensorRows& rows = kValues ? parameters.streamed_v : parameters.streamed_qk;
  tile::prefetch_tensor_map(map);
  for_each_step<kConfig, false, !kValues>(
      parameters, ring, [&](const auto& work, int column, int head, auto at) {
        if constexpr (kConfig.device_lengths && !kConfig.planned() && !kValues) {
          const int heads = Shared::streamed_heads(parameters);
          const int steps_left =
              (column - work.column_begin) / kConfig.block * heads + heads - 1 - head;
          const bool first = column == work.last_column && head == 0;
          if (parameters.order.table.count > 0 &&
              (first ? steps_left <= kClaimLead : steps_left == kClaimLead)) {
            tile::mbarrier_arrive(Shared::claim_barrier());
          }
        }
        const i64 start = kValues ? work.streamed_v_start : work.streamed_qk_start;
        const tile::RowBox box =
            tile::row_box(rows.window, start + head * rows.head_stride, column, work.column_end);
        ring.wait_empty(at);
        tile::mbarrier_arrive_expecting(ring.full(at), Tile::kBytes);
        tile::for_each_panel(box, stages[at.stage], [&](const auto& coordinates, u32 to) {
          tile::tma_load(to, map, coordinates, ring.full(at));
        });
      });
}

/// A whole warp. Sequences start anywhere, which TMA's alignment would not allow.
template <BackwardConfig kConfig>
__forceinline__ void stream_statistics(const BackwardParameters& parameters) {
  using Shared = BackwardShared<kConfig>;
  constexpr int kEach = tile::ceil_div(kConfig.block, 32);
  const Statistics& statistics = parameters.statistics;
  const auto ring = Shared::qk_ring();
  const int lane = tile::lane_index();
  // Every step waits for this warp, and the next pass relies on it too.
  tile::wait_for_previous_grid();
  tile::allow_next_grid();
  for_each_step<kConfig, true>(
      parameters, ring, [&](const auto& work, int column, int head, auto at) {
        const i64 start = work.statistics_start + head * statistics.rows + column;
        const int count = tile::lesser(work.column_end - column, kConfig.block);
        QueryStatistics queries[kEach] = {};
        [[maybe_unused]] DropoutRow dropout[kEach] = {};
#pragma unroll
        for (int i = 0; i < kEach; ++i) {
          if (32 * i + lane >= count) continue;
          queries[i] = statistics.queries[start + 32 * i + lane];
          if constexpr (kConfig.streams_dropout())
            dropout[i] = statistics.dropout[start + 32 * i + lane];
        }
        ring.wait_empty(at);
        auto& columns = Shared::columns(at.stage);
#pragma unroll
        for (int i = 0; i < kEach; ++i) {
          if (32 * i + lane >= kConfig.block) continue;
          const int place = 32 * i + columns.place(lane);
          columns.lse[place] = queries[i].lse;
          columns.delta[place] = queries[i].delta;
          if constexpr (kConfig.streams_dropout()) columns.dropout[place] = dropout[i];
        }
        tile::sync_warp();
        if (lane == 0) tile::mbarrier_arrive(ring.full(at));
      });
}

}  // namespace treadle::attention
