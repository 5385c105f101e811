// Barriers that count threads: the block's, the cluster's and the named ones.
#include <bit>

#include "fault.h"
#include "grid.h"

namespace treadle::emulator {
namespace {

void open_if_full(Barrier& barrier) {
  if (barrier.arrived == 0 || barrier.arrived < barrier.expected) return;
  barrier.arrived = 0;
  ++barrier.generation;
  grid().wake(barrier.waiters);
}

void pass(Barrier& barrier, int arrivals, const std::function<std::string()>& name) {
  const u64 generation = barrier.generation;
  barrier.arrived += arrivals;
  open_if_full(barrier);
  if (barrier.generation != generation) return;
  grid().wait(barrier.waiters, [&] {
    return text(name(), ", where ", barrier.arrived, " of ", barrier.expected, " have arrived");
  });
}

}  // namespace

void sync_block() {
  exchange("sync_block");
  Block& block = this_block();
  block.block_barrier.expected = block.live_threads;
  pass(block.block_barrier, 1, [] { return "the block's barrier"; });
}

void sync_cluster() {
  exchange("sync_cluster");
  Cluster& cluster = *this_block().cluster;
  cluster.barrier.expected = cluster.live_threads;
  pass(cluster.barrier, 1, [] { return "the cluster's barrier"; });
}

void leave_barriers() {
  Block& block = this_block();
  block.block_barrier.expected = block.live_threads;
  open_if_full(block.block_barrier);
  block.cluster->barrier.expected = block.cluster->live_threads;
  open_if_full(block.cluster->barrier);
}

void named_barrier(int barrier, int threads, bool wait) {
  const Thread& thread = this_thread();
  auto& barriers = thread.block->named_barriers;
  if (barrier < 1 || barrier >= std::ssize(barriers)) {
    fail("named barrier ", barrier, " is not from 1 to 15");
  }
  if (threads <= 0 || threads % kWarpThreads != 0) {
    fail("named barrier ", barrier, " counts ", threads, " threads, not whole warps");
  }
  // The hardware counts a warp as 32 threads, however many have exited.
  const WarpOperands& present = exchange("a named barrier", {1});
  u32 lanes = 0;
  for (int lane = 0; lane < kWarpThreads; ++lane) lanes |= present[lane][0] << lane;
  const int arrivals = thread.lane() == std::countr_zero(lanes) ? 1 + std::popcount(~lanes) : 1;

  Barrier& state = barriers[barrier];
  if (state.arrived != 0 && state.expected != threads) {
    fail("named barrier ", barrier, " counts ", threads, " threads here, but ", state.expected,
         " for those that have arrived");
  }
  state.expected = threads;
  if (wait) {
    pass(state, arrivals, [barrier] { return text("named barrier ", barrier); });
  } else {
    state.arrived += arrivals;
    open_if_full(state);
  }
}

}  // namespace treadle::emulator
