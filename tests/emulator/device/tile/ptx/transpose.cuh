// The emulator's version of kernels/tile/ptx/transpose.cuh.
#pragma once

#include "instructions.h"
#include "tile/scalars.h"

namespace treadle::tile {

inline u32 transpose_matrix(u32 pair) {
  const int lane = emulator::thread_index() % 32;
  const auto element = [&](int row) {
    return emulator::shuffle(pair, 4 * row + lane / 8) >> 16 * (lane / 4 % 2) & 0xffff;
  };
  const u32 low = element(lane % 4 * 2);
  return low | element(lane % 4 * 2 + 1) << 16;
}

}  // namespace treadle::tile
