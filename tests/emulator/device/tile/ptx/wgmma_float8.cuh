// The emulator's version of kernels/tile/ptx/wgmma_float8.cuh. Its sums keep all their bits.
#pragma once

#include "tile/ptx/wgmma.cuh"

namespace treadle::tile {

template <int N>
struct WgmmaFloat8 {
  template <bool kAIsE5M2, bool kBIsE5M2>
  static void four_from_shared(float* d, const u64* a, const u64* b) {
    for (int i = 0; i < 4; ++i) {
      emulator::wgmma(
          {N, emulator::Format::kFloat8, false, false, i > 0, a[i], b[i], kAIsE5M2, kBIsE5M2}, d,
          nullptr);
    }
  }
};

}  // namespace treadle::tile
