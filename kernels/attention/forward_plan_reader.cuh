// Under a mask plan, the warp that reads it for each tile, while the scheduler loads Q.
//
// It also works out all that it can for the consumers. Every instruction that they spend on a plan
// adds to a step's time.
#pragma once

#include "attention/forward_shared.cuh"

namespace treadle::attention {

/// The `Tile` of a CellWalk.
struct PlannedWork {
  const PlannedMask& mask;
  const Work& work;
  i32 first_query;

  [[nodiscard]] __forceinline__ int head() const {
    return mask.query_heads.divide(work.first_head);
  }
  [[nodiscard]] __forceinline__ CellRows cells() const {
    return mask.cells.of(work.batch, head(), first_query);
  }
  [[nodiscard]] __forceinline__ DetailStart detail() const {
    return mask.detail.start(work.batch, head(), first_query);
  }
  [[nodiscard]] __forceinline__ ColumnRange columns() const {
    return {work.key_begin, work.key_end};
  }
  [[nodiscard]] __forceinline__ ConsumerRows rows(int consumer) const {
    const Share& share = work.shares[consumer];
    return {share.unmasked.end < 0 ? -1 : share.first_token, share.unmasked};
  }
};

template <ForwardConfig kConfig>
class PlanReader {
  using Shared = ForwardShared<kConfig>;
  using Cells = CellRing<kConfig.consumers>;

 public:
  static __forceinline__ void run(const ForwardParameters& parameters) {
    typename Cells::Position cells_at;
    for (typename Shared::WorkRing::Position at;; at.advance()) {
      tile::mbarrier_sleep(Shared::described(at.stage), at.parity);
      Work& work = Shared::work(at.stage);
      const bool finished = work.finished != 0;
      const PlannedWork planned = {parameters.mask, work,
                                   packed_start(parameters.mask.q_offsets, work.batch)};
      CellWalk<kConfig.key_block, kConfig.consumers, PlannedWork> walk(planned);
      const auto& first_word = Shared::cell_ring().word(cells_at);
      walk.start(Shared::work_ring().full(at), work.key_end, Shared::cell_ring(), cells_at);
      describe_first_step(first_word, work);
      if constexpr (kConfig.mask == MaskForm::kIntervals) {
        read_first_ranges(parameters, planned, at.stage);
      }
      tile::sync_warp();
      if (tile::lane_index() == 0) tile::mbarrier_arrive(Shared::plan_read(at.stage));
      if (finished) return;
      walk.finish(Shared::cell_ring(), cells_at);
    }
  }

 private:
  static __forceinline__ void describe_first_step(const typename Cells::Word& word, Work& work) {
    const int consumer = tile::lane_index();
    if (consumer >= kConfig.consumers) return;
    const int key = top_column<kConfig.key_block>(word.visits, word.first_column);
    if (consumer == 0) work.last_key = key;
    const bool sees_second_cell = (word.any[consumer] >> (key / kCell % 32) & 2) != 0;
    work.shares[consumer].last_width = sees_second_cell ? 2 * kCell : kCell;
  }

  /// Each query's first interval. Most plans have no second.
  static __forceinline__ void read_first_ranges(const ForwardParameters& parameters,
                                                const PlannedWork& planned, int stage) {
    const Band& band = parameters.order.band;
    const MaskDetail& detail = parameters.mask.detail;
    const Work& work = planned.work;
    const DetailStart start = planned.detail();
#pragma unroll 1
    for (int i = tile::lane_index(); i < parameters.order.shape.tokens; i += 32) {
      // Queries past the length copy the last real one.
      const int row = tile::lesser(work.shares[0].first_token + i, work.visibility.rows - 1);
      ColumnRange keys = {};
      if (row >= 0 && detail.items > 0) {
        keys = detail.interval(detail.row(start, row), 0);
        keys = {tile::greater(keys.begin, work.visibility.begin(band, row)),
                tile::clamp(keys.end, 0, work.visibility.end(band, row))};
      }
      Shared::first_range(stage, i) = keys;
    }
  }
};

}  // namespace treadle::attention
