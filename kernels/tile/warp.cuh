// What the lanes of a warp do together, beyond single instructions.
#pragma once

#include "tile/scan.cuh"
#include "tile/tile.cuh"

namespace treadle::tile {

__forceinline__ const void* shuffle_pointer(const void* pointer, int lane) {
  const u64 bits = reinterpret_cast<u64>(pointer);
  const u32 low = shuffle(static_cast<u32>(bits), lane);
  return reinterpret_cast<const void*>(u64{shuffle(static_cast<u32>(bits >> 32), lane)} << 32 |
                                       low);
}

}  // namespace treadle::tile
