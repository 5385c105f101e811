// The state of a running grid: threads, warps, warpgroups, blocks and clusters.
#pragma once

#include <array>
#include <boost/context/fiber.hpp>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "device/instructions.h"
#include "shared_memory.h"

namespace treadle::emulator {

inline constexpr int kWarpThreads = 32;
inline constexpr int kWarpgroupWarps = 4;
inline constexpr int kWarpgroupThreads = kWarpgroupWarps * kWarpThreads;

struct Thread;
struct Block;
struct Cluster;

using WaitList = std::vector<Thread*>;

/// Counts one thread's asynchronous instructions of one kind, and the groups they were put in.
struct CommitGroups {
  u64 issued = 0;
  /// How many a wait has covered.
  u64 awaited = 0;
  std::vector<u64> group_ends;

  void commit() { group_ends.push_back(issued); }

  /// How many instructions must land for all but the newest `pending` groups to be done.
  u64 await(int pending) {
    if (std::ssize(group_ends) > pending) {
      awaited = *(group_ends.end() - pending - 1);
      group_ends.erase(group_ends.begin(), group_ends.end() - pending);
    }
    return awaited;
  }
};

/// One thread's copies of one kind, which land late and in order.
struct CopyQueue {
  CommitGroups groups;
  u64 landed = 0;
  /// Emptied whenever all have landed.
  std::vector<std::function<void()>> copies;
  WaitList waiters;

  void issue(std::function<void()> copy);
  void wait_for(u64 count, const char* what);
};

/// What one lane shows the others in an instruction that the whole warp executes.
using LaneOperands = std::array<u32, 6>;
using WarpOperands = std::array<LaneOperands, kWarpThreads>;

struct Warp {
  Thread* lanes = nullptr;
  // Masks of lanes.
  u32 live = 0;
  u32 runnable = 0;
  u32 arrived = 0;
  bool is_queued = false;
  int registers = 0;

  /// The instruction at which lanes in `arrived` wait.
  std::string_view instruction;
  u64 exchanges = 0;
  /// Used in turn, as a lane may reach the next exchange before another has read the last.
  std::array<WarpOperands, 2> operands = {};
};

struct Wgmma {
  WgmmaShape shape = {};
  int threads_issued = 0;
  std::array<float*, kWarpgroupThreads> d = {};
  /// Null if A is in shared memory.
  std::array<const u32*, kWarpgroupThreads> a = {};
  std::vector<u32> a_chunks;
  std::vector<u32> b_chunks;
};

struct Warpgroup {
  u64 landed = 0;
  std::deque<Wgmma> in_flight;
  /// The lowest value of `landed` that lets a waiter go on.
  u64 first_awaited = ~u64{0};
  WaitList waiters;
};

/// A named, block or cluster barrier.
struct Barrier {
  int expected = 0;
  int arrived = 0;
  u64 generation = 0;
  WaitList waiters;
};

struct Mbarrier {
  int count = 0;
  int pending_arrivals = 0;
  int pending_bytes = 0;
  u64 phase = 0;
  /// Whether a wait has seen the previous phase end.
  bool is_observed = true;
  WaitList waiters;
};

struct Thread {
  int index = 0;
  Warp* warp = nullptr;
  Block* block = nullptr;
  CommitGroups wgmmas;
  CopyQueue copies;
  CopyQueue tma_stores;
  /// While the thread is blocked: what on.
  const std::function<std::string()>* describe_wait = nullptr;
  boost::context::fiber scheduler;
  boost::context::fiber fiber;

  [[nodiscard]] int lane() const { return index % kWarpThreads; }
  [[nodiscard]] int warp_index() const { return index / kWarpThreads; }
  [[nodiscard]] std::string name() const;
};

struct Block {
  Block(Cluster& cluster, int index, int rank, int thread_count, int shared_bytes,
        int blocks_per_sm);

  /// The offset that a shared address of this block names.
  [[nodiscard]] u32 offset_of(u32 address, u32 alignment, const char* what) const;
  [[nodiscard]] u32 address_of(u32 offset) const;

  /// The block of this cluster with that rank, which must still be running.
  [[nodiscard]] Block& peer(int peer_rank, const char* what) const;

  Cluster* cluster;
  int index;
  int rank;
  int live_threads;
  int tma_loads_in_flight = 0;
  SharedMemory shared;
  Barrier block_barrier;
  std::array<Barrier, 16> named_barriers;
  /// By offset.
  std::map<u32, Mbarrier> mbarriers;
  /// Per thread, for each quarter of the SM: warp w draws on pool w % 4.
  std::array<int, kWarpgroupWarps> free_registers = {};
  WaitList register_waiters;
  std::vector<Warpgroup> warpgroups;
  std::vector<Warp> warps;
  std::vector<Thread> threads;
};

struct Cluster {
  /// Late signals find a peer that exits too soon, and prompt ones a stage released too soon.
  bool signals_late = false;
  int live_threads = 0;
  Barrier barrier;
  std::vector<std::unique_ptr<Block>> blocks;
};

/// As reports name it.
std::string thread_name(int block, int thread);

/// Waits for every live lane of the warp to reach `instruction`, and returns what each brought. The
/// result is good until the calling lane's next exchange.
const WarpOperands& exchange(std::string_view instruction, const LaneOperands& operands = {});

/// Lets through those who were waiting only for the current thread, which has just exited.
void leave_warp();
void leave_barriers();

/// Reports unless there is an mbarrier at `offset`.
Mbarrier& mbarrier_at(Block& block, u32 offset);
void arrive(Block& block, u32 offset, int expected_bytes);
void count_landed_bytes(Block& block, u32 offset, int bytes);

}  // namespace treadle::emulator
