// Barriers in shared memory. Their state is kept beside it, and a mark in their eight bytes shows
// whether something else has been written there.
#include <array>
#include <cstring>

#include "fault.h"
#include "grid.h"

namespace treadle::emulator {
namespace {

constexpr u64 kMark = 0xfff8'ffc1'fff8'ffc1;
constexpr int kMaxCount = (1 << 20) - 1;

std::string name(const Block& block, u32 offset) {
  return text("the mbarrier at ", hex(offset), " of block ", block.index);
}

u32 own_offset(u32 address) { return this_block().offset_of(address, sizeof kMark, "an mbarrier"); }

void end_phase_if_complete(Mbarrier& barrier) {
  if (barrier.pending_arrivals != 0 || barrier.pending_bytes != 0) return;
  ++barrier.phase;
  barrier.pending_arrivals = barrier.count;
  barrier.is_observed = false;
  grid().wake(barrier.waiters);
}

}  // namespace

Mbarrier& mbarrier_at(Block& block, u32 offset) {
  const auto found = block.mbarriers.find(offset);
  if (found == block.mbarriers.end()) fail(name(block, offset), " is not initialised");
  if (std::memcmp(block.shared.at(offset), &kMark, sizeof kMark) != 0) {
    fail(name(block, offset), " has been overwritten");
  }
  return found->second;
}

void arrive(Block& block, u32 offset, int expected_bytes) {
  Mbarrier& barrier = mbarrier_at(block, offset);
  if (barrier.pending_arrivals == 0) {
    fail("too many arrivals on ", name(block, offset), ": phase ", barrier.phase, " has all ",
         barrier.count, " and waits only for ", barrier.pending_bytes, " bytes");
  }
  // PTX requires that some wait sees each phase end before the next one has an arrival.
  if (!barrier.is_observed) {
    fail("too many arrivals on ", name(block, offset), ", whose count is ", barrier.count,
         ": no wait has seen phase ", barrier.phase - 1, " end");
  }
  if (expected_bytes < 0 || expected_bytes > kMaxCount) {
    fail(name(block, offset), " cannot expect ", expected_bytes, " bytes");
  }
  barrier.pending_bytes += expected_bytes;
  --barrier.pending_arrivals;
  end_phase_if_complete(barrier);
}

void count_landed_bytes(Block& block, u32 offset, int bytes) {
  Mbarrier& barrier = mbarrier_at(block, offset);
  barrier.pending_bytes -= bytes;
  end_phase_if_complete(barrier);
}

void mbarrier_init(u32 barrier, int arrivals) {
  Block& block = this_block();
  const u32 offset = own_offset(barrier);
  block.shared.check(offset, sizeof kMark, Access::kWrite, "an mbarrier");
  if (arrivals < 1 || arrivals > kMaxCount) {
    fail(name(block, offset), " cannot count ", arrivals, " arrivals");
  }
  Mbarrier& state = block.mbarriers[offset];
  if (!state.waiters.empty()) fail(name(block, offset), " is initialised while threads wait on it");
  state = {};
  state.count = state.pending_arrivals = arrivals;
  std::memcpy(block.shared.at(offset), &kMark, sizeof kMark);
}

void mbarrier_arrive(u32 barrier, int expected_bytes) {
  arrive(this_block(), own_offset(barrier), expected_bytes);
}

void mbarrier_arrive_at(u32 barrier, int rank) {
  const Block& block = this_block();
  if (block.cluster->signals_late && rank != block.rank) grid().stall();
  arrive(block.peer(rank, "a remote arrival"), own_offset(barrier), 0);
}

void store_at(int rank, u32 address, const int* words, u32 barrier) {
  std::array<int, 4> copy;
  std::memcpy(copy.data(), words, sizeof copy);
  Block& peer = this_block().peer(rank, "st.async");
  const u32 to = this_block().offset_of(address, sizeof copy, "st.async");
  const u32 full = own_offset(barrier);
  peer.shared.check(to, sizeof copy, Access::kWrite, "st.async");
  grid().defer([&peer, to, full, copy] {
    std::memcpy(peer.shared.at(to), copy.data(), sizeof copy);
    count_landed_bytes(peer, full, sizeof copy);
  });
}

void send_to(int rank, u32 address, const int* words, u32 barrier) {
  arrive(this_block().peer(rank, "st.async"), own_offset(barrier), 4 * sizeof(int));
  store_at(rank, address, words, barrier);
}

void mbarrier_wait(u32 barrier, u32 parity) {
  Block& block = this_block();
  const u32 offset = own_offset(barrier);
  if (parity > 1) fail("a wait on ", name(block, offset), " has parity ", parity, ", not 0 or 1");
  Mbarrier& state = mbarrier_at(block, offset);
  while (state.phase % 2 == parity) {
    grid().wait(state.waiters, [&state, offset] {
      return text("the mbarrier at ", hex(offset), ", whose phase ", state.phase, " lacks ",
                  state.pending_arrivals, " of ", state.count, " arrivals and ",
                  state.pending_bytes, " bytes");
    });
  }
  state.is_observed = true;
}

}  // namespace treadle::emulator
