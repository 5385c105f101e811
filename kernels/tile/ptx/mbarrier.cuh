// Barriers in shared memory that count arrivals and bytes. Each is named by its shared address.
#pragma once

#include "tile/scalars.h"

namespace treadle::tile {

__forceinline__ void mbarrier_init(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

/// Follows the last `mbarrier_init`, before the block or cluster syncs.
__forceinline__ void fence_mbarrier_init() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
#endif
}

__forceinline__ void mbarrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

/// Arrives on the barrier at the same address in block `rank` of the cluster.
__forceinline__ void mbarrier_arrive_at(u32 barrier, int rank) {
  asm volatile(
      "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
      "  mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(barrier),
      "r"(rank)
      : "memory");
}

/// Arrives, and holds the phase open until `bytes` more have landed.
__forceinline__ void mbarrier_arrive_expecting(u32 barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

/// Writes 16 bytes to block `rank` of the cluster. Its barrier gets one arrival when they land.
__forceinline__ void send_to(int rank, u32 address, const i32 (&words)[4], u32 barrier) {
  asm volatile(
      "{ .reg .b32 to, full; mapa.shared::cluster.u32 to, %1, %0;"
      "  mapa.shared::cluster.u32 full, %2, %0;"
      "  mbarrier.arrive.expect_tx.shared::cluster.b64 _, [full], 16;"
      "  st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
      "    [to], {%3, %4, %5, %6}, [full]; }" ::"r"(rank),
      "r"(address), "r"(barrier), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
      : "memory");
}

/// The same with no arrival: its barrier must expect the bytes.
__forceinline__ void store_at(int rank, u32 address, const i32 (&words)[4], u32 barrier) {
  asm volatile(
      "{ .reg .b32 to, full; mapa.shared::cluster.u32 to, %1, %0;"
      "  mapa.shared::cluster.u32 full, %2, %0;"
      "  st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
      "    [to], {%3, %4, %5, %6}, [full]; }" ::"r"(rank),
      "r"(address), "r"(barrier), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
      : "memory");
}

/// Returns once the current phase's parity differs from `parity`.
__forceinline__ void mbarrier_wait(u32 barrier, u32 parity) {
  asm volatile(
      "{ .reg .pred done;\n"
#if __CUDA_ARCH__ >= 900
      "retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
#else
      "retry: mbarrier.test_wait.parity.shared::cta.b64 done, [%0], %1;\n"
#endif
      "  @!done bra retry; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

/// The same for a wait that may be long. It sleeps, where polling would take issue slots.
__forceinline__ void mbarrier_sleep(u32 barrier, u32 parity) {
  asm volatile(
      "{ .reg .pred done;\n"
      "retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "  @!done nanosleep.u32 200;\n"
      "  @!done bra retry; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

}  // namespace treadle::tile
