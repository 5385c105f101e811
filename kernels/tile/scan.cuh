// Running totals over the threads of a warp or a block.
#pragma once

#include "tile/ptx/thread.cuh"

namespace treadle::tile {

/// `value` combined over this lane and those before it.
template <class Combine>
__forceinline__ u32 warp_scan(u32 value, Combine combine) {
  const int lane = thread_index() % 32;
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const u32 before = shuffle(value, greater(lane - step, 0));
    if (lane >= step) value = combine(value, before);
  }
  return value;
}

__forceinline__ u32 warp_running_sum(u32 value) {
  return warp_scan(value, [](u32 a, u32 b) { return a + b; });
}

struct Scanned {
  /// Of this thread and those before it, and of all.
  u32 own, total;
};

/// `scratch` has a word for each warp. Combining with 0 must change nothing.
template <int kThreads, class Combine>
__forceinline__ Scanned block_scan(u32 value, u32* scratch, Combine combine) {
  const int warp = thread_index() / 32;
  Scanned result = {warp_scan(value, combine), 0};
  if (thread_index() % 32 == 31) scratch[warp] = result.own;
  sync_block();
  for (int other = 0; other < kThreads / 32; ++other) {
    if (other < warp) result.own = combine(result.own, scratch[other]);
    result.total = combine(result.total, scratch[other]);
  }
  sync_block();
  return result;
}

template <int kThreads>
__forceinline__ Scanned block_running_sum(u32 value, u32* scratch) {
  return block_scan<kThreads>(value, scratch, [](u32 a, u32 b) { return a + b; });
}

}  // namespace treadle::tile
