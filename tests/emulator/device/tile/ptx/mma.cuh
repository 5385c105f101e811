// The emulator's version of kernels/tile/ptx/mma.cuh.
#pragma once

#include "format_of.h"
#include "instructions.h"
#include "tile/scalars.h"

namespace treadle::tile {

template <class Element>
void mma(float* d, const u32* a, const u32* b) {
  emulator::mma(emulator::kFormatOf<Element>, d, a, b);
}

using emulator::mma_float64;
using emulator::mma_tf32;

template <bool kSignedA, bool kSignedB>
void mma_bytes(i32* d, const u32* a, const u32* b) {
  emulator::mma_bytes(kSignedA, kSignedB, d, a, b);
}

inline void load_matrices_transposed(u32* fragment, u32 row_address) {
  emulator::load_matrices(fragment, row_address, true);
}

}  // namespace treadle::tile
