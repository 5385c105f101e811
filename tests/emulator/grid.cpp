#include "grid.h"

#include <algorithm>
#include <mutex>
#include <utility>

#include "fault.h"
#include "stack_pool.h"

namespace treadle::emulator {
namespace {

/// A warp keeps the processor for up to this many rounds of its lanes, so warps drift apart.
constexpr u64 kLongestBurst = 32;
/// While threads can run, deferred work lands at one step in this many.
constexpr u64 kLateness = 32;

std::mutex launch_mutex;
Grid* running_grid = nullptr;

template <class T>
T take(std::vector<T>& items, u64 random) {
  std::swap(items[random % items.size()], items.back());
  T item = std::move(items.back());
  items.pop_back();
  return item;
}

/// "0-3, 6" for ascending numbers, which may repeat.
std::string ranges(const std::vector<int>& numbers) {
  std::string result;
  for (std::size_t first = 0, last = 0; first < numbers.size(); first = ++last) {
    while (last + 1 < numbers.size() && numbers[last + 1] <= numbers[last] + 1) ++last;
    result += text(first == 0 ? "" : ", ", numbers[first]);
    if (numbers[last] != numbers[first]) result += text("-", numbers[last]);
  }
  return result;
}

std::string describe_waits(const Block& block) {
  std::map<std::string, std::vector<int>> warps_by_wait;
  for (const Thread& thread : block.threads) {
    if (thread.describe_wait != nullptr) {
      warps_by_wait[(*thread.describe_wait)()].push_back(thread.warp_index());
    }
  }
  std::string result;
  for (const auto& [wait, warps] : warps_by_wait) {
    result += text("\n  block ", block.index, ", warp ", ranges(warps), ": ", warps.size(),
                   warps.size() == 1 ? " thread waits for " : " threads wait for ", wait);
  }
  return result;
}

}  // namespace

Grid& grid() { return *running_grid; }

Grid::Grid(const Launch& launch)
    : launch_(launch), global_memory_(launch.device), random_(launch.seed) {}

void Grid::run(const Launch& launch) {
  const std::lock_guard lock(launch_mutex);
  Grid grid(launch);
  running_grid = &grid;
  try {
    grid.schedule();
  } catch (const Fault& fault) {
    grid.fault_ = fault.what();
  }
  // Destroying a blocked fiber unwinds it, which must not happen during another exception.
  grid.clusters_.clear();
  running_grid = nullptr;
  if (grid.fault_) throw Fault(*grid.fault_);
}

void Grid::schedule() {
  while (!fault_) {
    start_clusters();
    if (!deferred_.empty() && (ready_.empty() || random_() % kLateness == 0)) {
      land_some_work();
    } else if (!ready_.empty()) {
      run_some_warp();
    } else if (clusters_.empty()) {
      return;
    } else {
      report_deadlock();
    }
  }
}

void Grid::start_clusters() {
  clusters_.remove_if([](const Cluster& cluster) { return cluster.live_threads == 0; });
  const int capacity = std::max(1, launch_.sm_count / launch_.cluster);
  while (next_block_ < launch_.blocks && std::ssize(clusters_) < capacity) {
    Cluster& cluster = clusters_.emplace_back();
    cluster.signals_late = (launch_.seed + next_block_ / launch_.cluster) % 2 == 0;
    cluster.live_threads = launch_.cluster * launch_.threads;
    for (int rank = 0; rank < launch_.cluster; ++rank) {
      Block& block = *cluster.blocks.emplace_back(
          std::make_unique<Block>(cluster, next_block_++, rank, launch_.threads,
                                  launch_.shared_bytes, launch_.entry.blocks_per_sm));
      for (Thread& thread : block.threads) {
        thread.fiber = {std::allocator_arg, StackPool(),
                        [this, &thread](boost::context::fiber&& scheduler) {
                          thread.scheduler = std::move(scheduler);
                          run_thread();
                          return std::move(thread.scheduler);
                        }};
      }
      for (Warp& warp : block.warps) wake(warp, warp.live);
    }
  }
}

void Grid::run_thread() {
  try {
    launch_.entry.run(launch_.parameter);
    exit_thread();
  } catch (const Fault& fault) {
    fault_ = text(current_->name(), ": ", fault.what());
  }
}

void Grid::exit_thread() {
  Thread& thread = *current_;
  Block& block = *thread.block;
  if (thread.wgmmas.awaited < thread.wgmmas.issued) fail("exits without waiting for its wgmma");
  thread.copies.wait_for(thread.copies.groups.issued, "its cp.async");

  if (--block.live_threads == 0) {
    if (block.tma_loads_in_flight > 0) fail("the block exits with a TMA load in flight");
    for (const Thread& other : block.threads) {
      if (other.tma_stores.groups.awaited < other.tma_stores.groups.issued) {
        fail("the block exits with a TMA store in flight, issued by warp ", other.warp_index());
      }
    }
  }
  --block.cluster->live_threads;
  leave_warp();
  leave_barriers();
}

void Grid::run_some_warp() {
  Warp& warp = *take(ready_, random_());
  const u64 rounds = 1 + random_() % kLongestBurst;
  for (u64 round = 0; round < rounds && warp.runnable != 0 && !fault_; ++round) run_lanes(warp);
  warp.is_queued = false;
  wake(warp, warp.runnable);
}

void Grid::run_lanes(Warp& warp) {
  const u32 lanes = std::exchange(warp.runnable, 0);
  const int order = random_() % 2 == 0 ? 0 : kWarpThreads - 1;
  for (int i = 0; i < kWarpThreads && !fault_; ++i) {
    const int lane = i ^ order;
    if ((lanes >> lane & 1) == 0) continue;
    current_ = &warp.lanes[lane];
    current_->fiber = std::move(current_->fiber).resume();
  }
}

void Grid::land_some_work() { take(deferred_, random_())(); }

void Grid::report_deadlock() const {
  std::string waits;
  for (const Cluster& cluster : clusters_) {
    for (const auto& block : cluster.blocks) waits += describe_waits(*block);
  }
  fail("deadlock:", waits);
}

void Grid::suspend(const std::function<std::string()>& describe) {
  Thread& thread = *current_;
  thread.describe_wait = &describe;
  thread.scheduler = std::move(thread.scheduler).resume();
  thread.describe_wait = nullptr;
}

void Grid::wait(WaitList& list, const std::function<std::string()>& describe) {
  list.push_back(current_);
  suspend(describe);
}

void Grid::wake(Warp& warp, u32 lanes) {
  warp.runnable |= lanes;
  if (lanes != 0 && !std::exchange(warp.is_queued, true)) ready_.push_back(&warp);
}

void Grid::wake(WaitList& list) {
  for (Thread* thread : list) wake(*thread->warp, 1U << thread->lane());
  list.clear();
}

void Grid::yield() {
  wake(*current_->warp, 1U << current_->lane());
  suspend([] { return "its turn"; });
}

void Grid::stall() {
  defer([this, thread = current_] { wake(*thread->warp, 1U << thread->lane()); });
  suspend([] { return "its turn"; });
}

void Grid::defer(std::function<void()> work) { deferred_.push_back(std::move(work)); }

}  // namespace treadle::emulator
