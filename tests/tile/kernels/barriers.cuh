// Warps take turns at writing their number to a log, output 0, whose length is output 1. Only the
// barriers keep the turns in order.
#include "tile/ptx/mbarrier.cuh"
#include "tile/ptx/thread.cuh"

using namespace treadle::tile;

constexpr int kWarps = 3;

__forceinline__ void write_log(const Parameters& p, int entry) {
  if (thread_index() % 32 == 0) {
    static_cast<int*>(p.outputs[0])[atomic_add(static_cast<int*>(p.outputs[1]), 1)] = entry;
  }
  sync_warp();
}

__forceinline__ void named_barriers(const Parameters& p, int warp) {
  if (warp == kWarps - 1) named_barrier_arrive(13, 64);
  for (int round = 0; round < p.count; ++round) {
    named_barrier_sync(13 + warp, 64);
    write_log(p, warp);
    const bool is_last_turn = round == p.count - 1 && warp == kWarps - 1;
    if (!is_last_turn) named_barrier_arrive(13 + (warp + 1) % kWarps, 64);
  }
}

/// Warp 0 starts because a fresh barrier lets a wait for parity 1 through.
__forceinline__ void mbarrier_phases(const Parameters& p, int warp) {
  const u32 barriers = shared_address(shared_memory());
  if (thread_index() < kWarps) mbarrier_init(barriers + 8 * thread_index(), 32);
  sync_block();
  for (int round = 0; round < p.count; ++round) {
    const u32 parity = (round + (warp == 0)) % 2;
    if (p.action == Action::kMbarrierSleep) {
      mbarrier_sleep(barriers + 8 * warp, parity);
    } else {
      mbarrier_wait(barriers + 8 * warp, parity);
    }
    write_log(p, warp);
    mbarrier_arrive(barriers + 8 * ((warp + 1) % kWarps));
  }
}

/// The same between the blocks of a cluster. Each logs the rank in its shared addresses.
__forceinline__ void cluster(const Parameters& p, int rank) {
  const u32 barrier = shared_address(shared_memory());
  if (thread_index() == 0) {
    mbarrier_init(barrier, 1);
    fence_mbarrier_init();
  }
  sync_cluster();
  for (int round = 0; round < p.count; ++round) {
    mbarrier_wait(barrier, (round + (rank == 0)) % 2);
    write_log(p, static_cast<int>(barrier >> 24));
    if (thread_index() == 0) mbarrier_arrive_at(barrier, (rank + 1) % block_count());
  }
  sync_cluster();
}

extern "C" __global__ void test(const __grid_constant__ Parameters p) {
  allow_next_grid();
  wait_for_previous_grid();
  switch (p.action) {
    case Action::kNamedBarriers:
      return named_barriers(p, thread_index() / 32);
    case Action::kMbarrierPhases:
    case Action::kMbarrierSleep:
      return mbarrier_phases(p, thread_index() / 32);
    default:
      return cluster(p, block_index());
  }
}
