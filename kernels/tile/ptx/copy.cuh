// Asynchronous copies from global to shared memory, issued by each thread for itself.
#pragma once

#include "tile/scalars.h"

namespace treadle::tile {

/// Copies the first `source_bytes` and fills the rest of `kBytes` with zeros. Both addresses are
/// multiples of `kBytes`.
template <int kBytes>
__forceinline__ void copy_async(u32 destination, const void* source, int source_bytes = kBytes) {
  static_assert(kBytes == 4 || kBytes == 8 || kBytes == 16);
  if constexpr (kBytes == 16) {
    // Only this size can bypass L1.
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(destination), "l"(source),
                 "r"(source_bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(destination), "l"(source),
                 "n"(kBytes), "r"(source_bytes)
                 : "memory");
  }
}

/// 16 bytes, or else zeros, in which case any address will do. It takes far fewer instructions than
/// a count of bytes does.
__forceinline__ void copy_async_or_zeros(u32 destination, const void* source, bool exists) {
  asm volatile(
      "{ .reg .pred absent; setp.eq.b32 absent, %2, 0;"
      "  cp.async.cg.shared.global [%0], [%1], 16, absent; }" ::"r"(destination),
      "l"(source), "r"(int{exists})
      : "memory");
}

/// Brings the address into L2. Any address will do.
__forceinline__ void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/// Closes a group of this thread's copies.
__forceinline__ void copy_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Returns once all but the newest `kPending` groups have landed.
template <int kPending>
__forceinline__ void copy_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

/// Arrives on an mbarrier once this thread's earlier copies have landed. The barrier's count must
/// include this arrival.
__forceinline__ void mbarrier_arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

}  // namespace treadle::tile
