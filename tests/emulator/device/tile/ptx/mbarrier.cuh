// The emulator's version of kernels/tile/ptx/mbarrier.cuh.
#pragma once

#include "instructions.h"
#include "tile/scalars.h"

namespace treadle::tile {

using emulator::mbarrier_arrive_at;
using emulator::mbarrier_init;
using emulator::mbarrier_wait;
using emulator::send_to;
using emulator::store_at;

inline void fence_mbarrier_init() {}
inline void mbarrier_arrive(u32 barrier) { emulator::mbarrier_arrive(barrier, 0); }
inline void mbarrier_arrive_expecting(u32 barrier, int bytes) {
  emulator::mbarrier_arrive(barrier, bytes);
}

inline void mbarrier_sleep(u32 barrier, u32 parity) { mbarrier_wait(barrier, parity); }

}  // namespace treadle::tile
