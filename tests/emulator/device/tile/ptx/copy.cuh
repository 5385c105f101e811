// The emulator's version of kernels/tile/ptx/copy.cuh.
#pragma once

#include "instructions.h"
#include "tile/scalars.h"

namespace treadle::tile {

inline void prefetch(const void* /*address*/) {}

using emulator::copy_commit;
using emulator::mbarrier_arrive_after_copies;

template <int kBytes>
void copy_async(u32 destination, const void* source, int source_bytes = kBytes) {
  static_assert(kBytes == 4 || kBytes == 8 || kBytes == 16);
  emulator::copy_async(destination, source, kBytes, source_bytes);
}

inline void copy_async_or_zeros(u32 destination, const void* source, bool exists) {
  emulator::copy_async(destination, source, 16, exists ? 16 : 0);
}

template <int kPending>
void copy_wait() {
  emulator::copy_wait(kPending);
}

}  // namespace treadle::tile
