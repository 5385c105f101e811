// Transposes an 8x8 matrix of 16-bit elements in a warp's registers, laid out as in matrix.cuh.
#pragma once

#include "tile/scalars.h"

namespace treadle::tile {

__forceinline__ u32 transpose_matrix(u32 pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

}  // namespace treadle::tile
