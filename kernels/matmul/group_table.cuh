// Writes the table of group_table.h, in one block.
#pragma once

#include "matmul/group_table.h"
#include "tile/scan.cuh"

namespace treadle::matmul {

__forceinline__ void write_group_table(const GroupTableParameters& p) {
  tile::wait_for_previous_grid();
  tile::allow_next_grid();
  u32* const scratch = reinterpret_cast<u32*>(tile::shared_memory());
  const auto bound = [&p](i32 i) {
    return static_cast<u32>(i < p.offset_count ? tile::clamp<i64>(p.offsets[i], 0, p.rows)
                                               : p.rows);
  };
  u32 runs_before = 0;
  u32 highest_before = 0;
  for (i32 first = 0; first < p.groups; first += kGroupTableThreads) {
    const i32 group = first + tile::thread_index();
    const u32 next = bound(group + 1);
    const auto highest =
        tile::block_scan<kGroupTableThreads>(bound(group), scratch, tile::greater<u32>);
    const u32 begin = tile::greater(highest.own, highest_before);
    const u32 end = tile::greater(begin, next);
    u32 runs = p.run_rows == 0 ? 1 : tile::ceil_div<u32>(end - begin, p.run_rows);
    if (group >= p.groups) runs = 0;

    const auto counted = tile::block_running_sum<kGroupTableThreads>(runs, scratch);
    GroupRun* const own = p.table->runs() + (runs_before + counted.own - runs);
    for (u32 i = 0; i < runs; ++i) {
      own[i] = {group % p.batch, static_cast<i32>(begin + i * p.run_rows), static_cast<i32>(end)};
    }
    runs_before += counted.total;
    highest_before = tile::greater(highest_before, highest.total);
  }
  if (tile::thread_index() == 0) *p.table = {0, static_cast<i32>(runs_before)};
}

}  // namespace treadle::matmul
