// The emulator's version of kernels/tile/ptx/wgmma_int8_tf32.cuh.
#pragma once

#include "tile/ptx/wgmma.cuh"

namespace treadle::tile {

inline void pin(i32&) {}

template <int N>
struct WgmmaKMajor {
  template <bool kAIsSigned, bool kBIsSigned>
  static void of_integers(i32* d, u64 a, u64 b, bool accumulate) {
    emulator::wgmma(
        {N, emulator::Format::kInteger8, false, false, accumulate, a, b, kAIsSigned, kBIsSigned},
        reinterpret_cast<float*>(d), nullptr);
  }
  static void of_tf32(float* d, u64 a, u64 b, bool accumulate) {
    emulator::wgmma({N, emulator::Format::kTf32, false, false, accumulate, a, b}, d, nullptr);
  }
};

}  // namespace treadle::tile
