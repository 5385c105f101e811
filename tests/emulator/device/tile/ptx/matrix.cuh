// The emulator's version of kernels/tile/ptx/matrix.cuh.
#pragma once

#include "instructions.h"
#include "tile/scalars.h"

namespace treadle::tile {

inline void store_matrices(u32 row_address, const u32* fragment) {
  emulator::store_matrices(row_address, fragment, false);
}
inline void store_matrices_transposed(u32 row_address, const u32* fragment) {
  emulator::store_matrices(row_address, fragment, true);
}

inline void load_matrices(u32* fragment, u32 row_address) {
  emulator::load_matrices(fragment, row_address, false);
}

}  // namespace treadle::tile
