// The emulator's version of kernels/tile/ptx/im2col.cuh.
#pragma once

#include "instructions.h"
#include "tile/scalars.h"
#include "tile/tensor_map.h"

namespace treadle::tile {

template <u16 kBlocks, int kRank>
void tma_load_pixels(u32 destination, const TensorMap& map, const int (&at)[kRank + 2],
                     const int (&offsets)[kRank], u32 barrier) {
  emulator::tma_load_pixels(destination, &map, kRank, at, offsets, barrier, kBlocks);
}

}  // namespace treadle::tile
