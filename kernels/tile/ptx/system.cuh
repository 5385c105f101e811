// What a thread needs to meet those of another GPU.
#pragma once

#include "tile/scalars.h"

namespace treadle::tile {

// Whole and coherent across GPUs, but they order no other access.
__forceinline__ void store_system(u64* address, u64 value) {
  asm volatile("st.relaxed.sys.global.b64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
}
__forceinline__ u64 load_system(const u64* address) {
  u64 value;
  asm volatile("ld.relaxed.sys.global.b64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
  return value;
}

__forceinline__ u64 nanoseconds() {
  u64 time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

/// Ends the kernel with an error, which the context does not survive.
__forceinline__ void trap() { asm volatile("trap;"); }

}  // namespace treadle::tile
