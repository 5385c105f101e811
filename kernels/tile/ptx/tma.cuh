// The tensor memory accelerator. Every map has rank 5; coordinates run innermost first.
#pragma once

#include "tile/scalars.h"
#include "tile/tensor_map.h"

namespace treadle::tile {

#define TREADLE_COORDINATES(at) "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4])

__forceinline__ void prefetch_tensor_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

/// Copies one box to shared memory, and counts all its bytes on `barrier`.
__forceinline__ void tma_load(u32 destination, const TensorMap& map, const int (&at)[5],
                              u32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6, %7}], [%2];" ::"r"(destination),
      "l"(&map), "r"(barrier), TREADLE_COORDINATES(at)
      : "memory");
}

/// The same, for data that is read once: L2 drops it first.
__forceinline__ void tma_load_once(u32 destination, const TensorMap& map, const int (&at)[5],
                                   u32 barrier) {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%4, %5, %6, %7, %8}], [%2], %3;" ::"r"(destination),
      "l"(&map), "r"(barrier), "l"(policy), TREADLE_COORDINATES(at)
      : "memory");
}

/// The same, to the same addresses in each block of the cluster whose bit is set in `blocks`.
__forceinline__ void tma_multicast(u32 destination, const TensorMap& map, const int (&at)[5],
                                   u32 barrier, u16 blocks) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%4, %5, %6, %7, %8}], [%2], %3;" ::"r"(destination),
      "l"(&map), "r"(barrier), "h"(blocks), TREADLE_COORDINATES(at)
      : "memory");
}

/// Brings one box into L2.
__forceinline__ void tma_prefetch(const TensorMap& map, const int (&at)[5]) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(&map),
               TREADLE_COORDINATES(at)
               : "memory");
}

/// Copies one box to global memory, leaving out what is out of bounds.
__forceinline__ void tma_store(const TensorMap& map, const int (&at)[5], u32 source) {
  asm volatile(
      "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group"
      " [%0, {%2, %3, %4, %5, %6}], [%1];" ::"l"(&map),
      "r"(source), TREADLE_COORDINATES(at)
      : "memory");
}

/// Like `tma_store`, but adds to what is there, atomically for each element.
__forceinline__ void tma_store_add(const TensorMap& map, const int (&at)[5], u32 source) {
  asm volatile(
      "cp.reduce.async.bulk.tensor.5d.global.shared::cta.add.bulk_group"
      " [%0, {%2, %3, %4, %5, %6}], [%1];" ::"l"(&map),
      "r"(source), TREADLE_COORDINATES(at)
      : "memory");
}

#undef TREADLE_COORDINATES

/// Closes a group of this thread's stores.
__forceinline__ void tma_store_commit() {
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

/// Returns once all but the newest `kPending` groups have read their shared memory.
template <int kPending>
__forceinline__ void tma_store_wait_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

/// Makes this thread's writes to shared memory visible to TMA and wgmma.
__forceinline__ void fence_async_shared() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

}  // namespace treadle::tile
