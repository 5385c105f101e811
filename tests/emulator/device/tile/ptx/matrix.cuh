// The emulator's version of kernels/tile/ptx/matrix.cuh.
#pragma once

#include "instructions.h"
#include "tile/scalars.h"

namespace treadle::tile {

using emulator::store_matrices;

inline void load_matrices(u32* fragment, u32 row_address) {
  emulator::load_matrices(fragment, row_address, false);
}

}  // namespace treadle::tile
