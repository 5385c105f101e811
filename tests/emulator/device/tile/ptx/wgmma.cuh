// The emulator's version of kernels/tile/ptx/wgmma.cuh.
#pragma once

#include "format_of.h"
#include "instructions.h"
#include "tile/scalars.h"

namespace treadle::tile {

using emulator::wgmma_commit;

inline void wgmma_fence() { emulator::sync_warp(); }

template <int kPending>
void wgmma_wait() {
  emulator::wgmma_wait(kPending);
}

inline void pin(float&) {}
inline void pin(u32&) {}
template <class T>
void pin(T*&) {}

template <int N>
struct Wgmma {
  static_assert(N >= 8 && N <= 256 && N % 8 == 0);

  template <class Element, bool kTransposeA, bool kTransposeB>
  static void from_shared(float* d, u64 a, u64 b, bool accumulate) {
    emulator::wgmma({N, emulator::kFormatOf<Element>, kTransposeA, kTransposeB, accumulate, a, b},
                    d, nullptr);
  }
  template <class Element, bool kTransposeB>
  static void from_registers(float* d, const u32* a, u64 b, bool accumulate) {
    emulator::wgmma({N, emulator::kFormatOf<Element>, false, kTransposeB, accumulate, 0, b}, d, a);
  }

  template <class Element, bool kTransposeA, bool kTransposeB>
  static void four_from_shared(float* d, const u64* a, const u64* b, bool accumulate) {
    for (int i = 0; i < 4; ++i) {
      from_shared<Element, kTransposeA, kTransposeB>(d, a[i], b[i], accumulate || i > 0);
    }
  }
  template <class Element, bool kTransposeB>
  static void four_from_registers(float* d, const u32* a, const u64* b, bool accumulate) {
    for (int i = 0; i < 4; ++i) {
      from_registers<Element, kTransposeB>(d, &a[4 * i], b[i], accumulate || i > 0);
    }
  }
};

}  // namespace treadle::tile
