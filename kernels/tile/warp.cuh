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

/// Lane i of a quad gets word i of each of the four.
__forceinline__ void transpose_in_quad(u32 (&words)[4]) {
#pragma unroll
  for (int bit = 1; bit < 4; bit *= 2) {
    const bool is_upper = (thread_index() & bit) != 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if ((i & bit) != 0) continue;
      const u32 received = shuffle_xor(is_upper ? words[i] : words[i + bit], bit);
      words[i] = is_upper ? received : words[i];
      words[i + bit] = is_upper ? words[i + bit] : received;
    }
  }
}

}  // namespace treadle::tile
