#pragma once

#include <atomic>
#include <cstdint>

namespace treadle::emulator {

/// What `treadle_emulator_counter` reads.
struct Counters {
  using Counter = std::atomic<std::int64_t>;

  Counter launches;
  Counter compilations;
  Counter module_loads;
  Counter allocations;
  Counter allocated_bytes;
  Counter freed_bytes;
  Counter synchronizations;
  Counter wgmmas;
  Counter mmas;
  Counter tma_bytes;
  Counter last_blocks;
  Counter last_sms;
  Counter last_device;
  Counter last_stream;
};

inline Counters counters;

}  // namespace treadle::emulator
