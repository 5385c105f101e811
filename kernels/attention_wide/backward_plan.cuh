// Reads a batch's lengths and offsets, and writes the tables of backward_schedule.h. One block.
#pragma once

#include "attention_wide/backward_parameters.h"
#include "tile/scan.cuh"

namespace treadle::attention::wide_backward {

/// A sum over the block's threads that runs on from one call to the next.
class RunningSum {
 public:
  /// Returns the sum of all that came before. It stops growing soon after `most`.
  __forceinline__ u32 add(u32 value, u32 most = kUnbounded * 2U) {
    u32* const scratch = reinterpret_cast<u32*>(tile::shared_memory());
    const tile::Scanned scanned = tile::block_running_sum<kPlanThreads>(value, scratch);
    const u32 before = total_ + scanned.own - value;
    total_ = tile::lesser(total_ + scanned.total, most + 1);
    return before;
  }

 private:
  u32 total_ = 0;
};

__forceinline__ void write_entries(const PlanParameters& p) {
  const Schedule& schedule = p.schedule;
  RunningSum wanted_strips, wanted_key_tiles, blocks, strips, key_tiles;
  for (int i = tile::thread_index(); i - tile::thread_index() <= schedule.sequences;
       i += kPlanThreads) {
    SequenceEntry entry = {};
    Progress& size = entry.size;
    if (i < schedule.sequences) {
      entry.by_queries = describe_pass(p.layout, p.workspace, i, false);
      entry.by_keys = describe_pass(p.layout, p.workspace, i, true);
      // Even without queries there is a strip, in whose round dK and dV are cleared.
      size.strips = tile::ceil_div(tile::greater(entry.by_queries.first_rows, 1), kTileRows);
      size.key_tiles = tile::ceil_div(extent_of(entry.by_keys).written_rows, kTileRows);
    }
    const u32 strips_before = wanted_strips.add(size.strips, p.most_strips);
    const u32 key_tiles_before = wanted_key_tiles.add(size.key_tiles, p.most_key_tiles);
    if (strips_before + size.strips > p.most_strips ||
        key_tiles_before + size.key_tiles > p.most_key_tiles) {
      size = {};
    }
    entry.first_start = static_cast<i32>(strips_before);
    for (int strip = 0; strip < size.strips; ++strip) {
      schedule.strip_starts[entry.first_start + strip] = size.blocks;
      size.blocks += schedule.keys({&entry, 0, strip}).blocks;
    }
    const int units = schedule.heads / schedule.unit_heads;
    entry.start = {static_cast<i32>(blocks.add(size.blocks * schedule.heads)),
                   static_cast<i32>(strips.add(size.strips * schedule.heads)),
                   static_cast<i32>(key_tiles.add(size.key_tiles * units))};
    if (i <= schedule.sequences) schedule.entries[i] = entry;
  }
}

__forceinline__ void write_schedule(const PlanParameters& p) {
  write_entries(p);
  tile::sync_block();
  for (int round = tile::thread_index(); round <= p.schedule.rounds; round += kPlanThreads) {
    p.schedule.boundaries[round] = p.schedule.boundary(round);
  }
  // It ran beside the statistics, which the next kernel needs too.
  tile::wait_for_previous_grid();
  tile::allow_next_grid();
}

}  // namespace treadle::attention::wide_backward
