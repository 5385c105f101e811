// Under a plan of intervals, the spare producer warp reads each query's first one for the
// consumers. Every instruction that they spend on a mask adds to a step's time, and most plans have
// no second.
#pragma once

#include "attention/forward_scheduler.cuh"
#include "attention/forward_shared.cuh"

namespace treadle::attention {

/// The consumers release a tile only after they have waited for this, so it needs no ring.
template <ForwardConfig kConfig>
__forceinline__ void read_first_ranges(const ForwardParameters& parameters) {
  using Shared = ForwardShared<kConfig>;
  const Band& band = parameters.order.band;
  const MaskDetail& detail = parameters.mask.detail;
  for (typename Shared::WorkRing::Position at;; at.advance()) {
    tile::mbarrier_sleep(Shared::work_ring().full(at), at.parity);
    const Work& work = Shared::work(at.stage);
    const bool finished = work.finished != 0;
    const DetailStart start =
        PlannedWork{parameters.mask, work, packed_start(parameters.mask.q_offsets, work.batch)}
            .detail();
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
      Shared::first_range(at.stage, i) = keys;
    }
    tile::sync_warp();
    if (tile::lane_index() == 0) tile::mbarrier_arrive(Shared::ranges_read(at.stage));
    if (finished) return;
  }
}

}  // namespace treadle::attention
