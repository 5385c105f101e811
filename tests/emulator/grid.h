// Runs one launch. Each GPU thread is a fiber, and the unit of scheduling is the warp: its lanes
// run one after another until each blocks. Which warp runs next, and when asynchronous work lands,
// follows from the seed.
#pragma once

#include <functional>
#include <list>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include "global_memory.h"
#include "machine.h"

namespace treadle::emulator {

struct Launch {
  EntryPoint entry = {};
  const void* parameter = nullptr;
  int blocks = 1;
  int threads = 1;
  int cluster = 1;
  int shared_bytes = 0;
  int device = 0;
  int sm_count = 1;
  u64 seed = 0;
};

class Grid {
 public:
  /// Throws a `Fault` if the kernel has one. Calls from several host threads take turns.
  static void run(const Launch& launch);

  [[nodiscard]] const EntryPoint& entry() const { return launch_.entry; }
  [[nodiscard]] int block_count() const { return launch_.blocks; }
  [[nodiscard]] GlobalMemory& global_memory() { return global_memory_; }
  [[nodiscard]] Thread& current_thread() const { return *current_; }

  /// Blocks the current thread until it is woken. `describe` says what for, should it never be.
  void suspend(const std::function<std::string()>& describe);
  void wait(WaitList& list, const std::function<std::string()>& describe);
  void wake(Warp& warp, u32 lanes);
  void wake(WaitList& list);

  /// Lets other warps run.
  void yield();

  /// Holds the current thread back for as long as deferred work.
  void stall();

  /// Does `work` at some later time, usually only when no thread can run.
  void defer(std::function<void()> work);

 private:
  explicit Grid(const Launch& launch);

  void schedule();
  void start_clusters();
  void run_thread();
  void exit_thread();
  void run_some_warp();
  void run_lanes(Warp& warp);
  void land_some_work();
  [[noreturn]] void report_deadlock() const;

  Launch launch_;
  GlobalMemory global_memory_;
  std::mt19937_64 random_;
  int next_block_ = 0;
  std::vector<Warp*> ready_;
  std::vector<std::function<void()>> deferred_;
  Thread* current_ = nullptr;
  std::optional<std::string> fault_;
  std::list<Cluster> clusters_;
};

/// The launch that is running.
Grid& grid();

inline Thread& this_thread() { return grid().current_thread(); }
inline Block& this_block() { return *this_thread().block; }

}  // namespace treadle::emulator
