#include "treadle_emulator.h"

#include <map>
#include <string_view>

#include "counters.h"
#include "driver.h"
#include "global_memory.h"

using namespace treadle::emulator;

void treadle_emulator_register(const void* start, std::size_t bytes, int device) {
  add_tensor({address_of(start), bytes, device});
}

void treadle_emulator_unregister(const void* start) { remove_tensor(address_of(start)); }

void treadle_emulator_set_seed(std::uint64_t seed) { treadle::emulator::seed() = seed; }

std::int64_t treadle_emulator_counter(const char* name) {
  static const std::map<std::string_view, const Counters::Counter*> kCounters = {
      {"launches", &counters.launches},
      {"compilations", &counters.compilations},
      {"module_loads", &counters.module_loads},
      {"allocations", &counters.allocations},
      {"allocated_bytes", &counters.allocated_bytes},
      {"freed_bytes", &counters.freed_bytes},
      {"synchronizations", &counters.synchronizations},
      {"wgmmas", &counters.wgmmas},
      {"mmas", &counters.mmas},
      {"tma_bytes", &counters.tma_bytes},
      {"last_blocks", &counters.last_blocks},
      {"last_sms", &counters.last_sms},
      {"last_device", &counters.last_device},
      {"last_stream", &counters.last_stream}};
  const auto found = kCounters.find(name);
  return found == kCounters.end() ? -1 : found->second->load();
}
