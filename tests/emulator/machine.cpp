#include "machine.h"

#include <algorithm>
#include <utility>

#include "fault.h"
#include "grid.h"

namespace treadle::emulator {
namespace {

constexpr int kRankShift = 24;
constexpr int kRegistersPerSm = 65536;

/// What ptxas gives each thread of a kernel that moves registers between warpgroups.
int registers_at_entry(int threads, int blocks) {
  return std::min(256, kRegistersPerSm / blocks / threads / 8 * 8);
}

}  // namespace

void CopyQueue::issue(std::function<void()> copy) {
  copies.push_back(std::move(copy));
  ++groups.issued;
  grid().defer([this] {
    copies[copies.size() - (groups.issued - landed)]();
    if (++landed == groups.issued) copies.clear();
    grid().wake(waiters);
  });
}

void CopyQueue::wait_for(u64 count, const char* what) {
  while (landed < count) grid().wait(waiters, [what] { return what; });
}

std::string thread_name(int block, int thread) {
  return text("block ", block, ", warp ", thread / kWarpThreads, ", lane ", thread % kWarpThreads);
}

std::string Thread::name() const { return thread_name(block->index, index); }

Block::Block(Cluster& cluster, int index, int rank, int thread_count, int shared_bytes,
             int blocks_per_sm)
    : cluster(&cluster),
      index(index),
      rank(rank),
      live_threads(thread_count),
      shared(shared_bytes, index, thread_count),
      warpgroups((thread_count + kWarpgroupThreads - 1) / kWarpgroupThreads),
      warps((thread_count + kWarpThreads - 1) / kWarpThreads),
      threads(thread_count) {
  for (int i = 0; i < thread_count; ++i) {
    Thread& thread = threads[i];
    Warp& warp = warps[i / kWarpThreads];
    thread.index = i;
    thread.warp = &warp;
    thread.block = this;
    warp.lanes = &thread - thread.lane();
    warp.live |= 1U << thread.lane();
    warp.registers = registers_at_entry(thread_count, blocks_per_sm);
  }
}

u32 Block::address_of(u32 offset) const { return static_cast<u32>(rank) << kRankShift | offset; }

u32 Block::offset_of(u32 address, u32 alignment, const char* what) const {
  if (address >> kRankShift != static_cast<u32>(rank)) {
    fail(what, " at shared address ", hex(address),
         " is outside shared memory: this block's begins at ",
         hex(address_of(SharedMemory::kFirstOffset)));
  }
  if (address % alignment != 0) {
    fail(what, " at shared address ", hex(address), " is misaligned: it needs a multiple of ",
         alignment);
  }
  return address - address_of(0);
}

Block& Block::peer(int peer_rank, const char* what) const {
  if (peer_rank < 0 || peer_rank >= std::ssize(cluster->blocks)) {
    fail(what, " names rank ", peer_rank, " in a cluster of ", cluster->blocks.size());
  }
  Block& target = *cluster->blocks[peer_rank];
  if (target.live_threads == 0) fail(what, " signals block ", target.index, ", which has exited");
  return target;
}

}  // namespace treadle::emulator
