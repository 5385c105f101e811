// Four 8x8 matrices of 16-bit elements, between shared memory and a warp's registers. Lane l names
// row l % 8 of matrix l / 8, and holds elements 2 * (l % 4) and the next of row l / 4 of each.
#pragma once

#include "tile/scalars.h"

namespace treadle::tile {

__forceinline__ void load_matrices(u32* fragment, u32 row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
               : "r"(row_address)
               : "memory");
}

__forceinline__ void store_matrices(u32 row_address, const u32* fragment) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address),
      "r"(fragment[0]), "r"(fragment[1]), "r"(fragment[2]), "r"(fragment[3])
      : "memory");
}

/// The same, with each of the four matrices transposed.
__forceinline__ void store_matrices_transposed(u32 row_address, const u32* fragment) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address),
      "r"(fragment[0]), "r"(fragment[1]), "r"(fragment[2]), "r"(fragment[3])
      : "memory");
}

}  // namespace treadle::tile
