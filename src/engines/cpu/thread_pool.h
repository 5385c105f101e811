// The threads that every CPU engine shares.
#pragma once

#include <cstdint>

namespace treadle::engines::cpu {

inline constexpr int kMostThreads = 1024;

/// TREADLE_NUM_THREADS, or else the number of cores in the affinity mask. Throws InvalidArgument
/// if the variable is not a number from 1 to kMostThreads.
int default_thread_count();

/// Grows the pool until `threads` threads, the caller included, can share a loop. Engines call this
/// when they build, so that running allocates nothing.
void reserve_threads(int threads);

using LoopBody = void (*)(const void* context, std::int64_t index, int worker);
void run_loop(std::int64_t count, int workers, LoopBody body, const void* context);

/// Calls `body(index, worker)` once for each index below `count`, handed out in ascending order,
/// and returns when all are done. `worker` is below `workers` and belongs to one thread for the
/// whole loop, so it can select scratch memory. `body` must not throw.
///
/// The caller always takes part, so loops make progress when many are started at once or nested. A
/// child of fork starts threads of its own in its first loop.
template <class Body>
void parallel_for(std::int64_t count, int workers, const Body& body) {
  const LoopBody call = [](const void* context, std::int64_t index, int worker) {
    (*static_cast<const Body*>(context))(index, worker);
  };
  run_loop(count, workers, call, &body);
}

}  // namespace treadle::engines::cpu
