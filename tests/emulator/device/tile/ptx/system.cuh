// The emulator's version of kernels/tile/ptx/system.cuh.
#pragma once

#include "tile/scalars.h"
#include "trap.h"

namespace treadle::tile {

inline void store_system(u64* address, u64 value) { *address = value; }
inline u64 load_system(const u64* address) { return *address; }

/// No other GPU runs during a launch, so waiting is futile: each reading is a second later.
inline u64 nanoseconds() { return emulator::next_second() * 1'000'000'000; }

inline void trap() { emulator::report_trap(); }

}  // namespace treadle::tile
