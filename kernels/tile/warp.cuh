// What the lanes of a warp do together, beyond single instructions.
#pragma once

#include "tile/tile.cuh"

namespace treadle::tile {

__forceinline__ const void* shuffle_pointer(const void* pointer, int lane) {
  const u64 bits = reinterpret_cast<u64>(pointer);
  const u32 low = shuffle(static_cast<u32>(bits), lane);
  return reinterpret_cast<const void*>(u64{shuffle(static_cast<u32>(bits >> 32), lane)} << 32 |
                                       low);
}

/// The sum of `value` over this lane and those before it.
__forceinline__ u32 warp_running_sum(u32 value) {
  const int lane = lane_index();
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const u32 before = shuffle(value, greater(lane - step, 0));
    if (lane >= step) value += before;
  }
  return value;
}

}  // namespace treadle::tile
