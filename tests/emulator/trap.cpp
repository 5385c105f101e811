#include "device/trap.h"

#include <atomic>

#include "fault.h"

namespace treadle::emulator {

u64 next_second() {
  static std::atomic<u64> seconds;
  return ++seconds;
}

void report_trap() { fail("the kernel trapped"); }

}  // namespace treadle::emulator
