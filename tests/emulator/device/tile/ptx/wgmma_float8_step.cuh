// The emulator's version of kernels/tile/ptx/wgmma_float8_step.cuh. Its sums keep all their bits.
#pragma once

#include "tile/ptx/wgmma.cuh"

namespace treadle::tile {

template <int N>
struct WgmmaFloat8Step {
  template <class A, class B, bool kAdd>
  static void from_shared(float* d, u64 a, u64 b) {
    emulator::wgmma(shape<A, B>(a, b, kAdd), d, nullptr);
  }
  template <class A, class B, bool kAdd>
  static void from_registers(float* d, const u32* a, u64 b) {
    emulator::wgmma(shape<A, B>(0, b, kAdd), d, a);
  }

 private:
  template <class A, class B>
  static emulator::WgmmaShape shape(u64 a, u64 b, bool accumulate) {
    constexpr bool kAIsE5M2 = kSameType<A, Float8E5M2>;
    constexpr bool kBIsE5M2 = kSameType<B, Float8E5M2>;
    return {N, emulator::Format::kFloat8, false, false, accumulate, a, b, kAIsE5M2, kBIsE5M2};
  }
};

}  // namespace treadle::tile
