#include "runtime/device.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <map>
#include <mutex>
#include <vector>

#include "runtime/driver.h"
#include "runtime/library.h"
#include "runtime/partition.h"
#include "support/text.h"

namespace treadle::runtime {
namespace {

/// Lets the test suite take a GPU for one with less shared memory.
int within_test_limit(int shared_bytes) {
  const auto text = environment("TREADLE_TEST_SHARED_KIB");
  if (!text) return shared_bytes;
  const int kibibytes = std::atoi(text->c_str());
  if (kibibytes < 99 || std::to_string(kibibytes) != *text) {
    throw Error("TREADLE_TEST_SHARED_KIB is \"" + *text + "\", not a number from 99 up");
  }
  return std::min(shared_bytes >> 10, kibibytes) << 10;
}

DeviceFacts query_device(int ordinal) {
  int device = 0;
  check(driver().device_get(&device, ordinal), "finding a GPU");
  std::array<char, 256> name = {};
  check(driver().device_name(name.data(), name.size() - 1, device), "reading a GPU's name");
  const auto attribute = [device](cu::DeviceAttribute which) {
    int value = 0;
    check(driver().device_attribute(&value, which, device), "reading a GPU's properties");
    return value;
  };
  using enum cu::DeviceAttribute;
  return {.name = name.data(),
          .capability = attribute(kCapabilityMajor) * 10 + attribute(kCapabilityMinor),
          .sm_count = attribute(kSmCount),
          .shared_bytes_per_block = within_test_limit(attribute(kSharedBytesPerBlockOptIn)),
          .l2_bytes = attribute(kL2Bytes)};
}

std::vector<DeviceFacts> query_devices() {
  int count = 0;
  check(driver().device_count(&count), "counting GPUs");
  std::vector<DeviceFacts> facts(count);
  for (int ordinal = 0; ordinal < count; ++ordinal) facts[ordinal] = query_device(ordinal);
  return facts;
}

const std::vector<DeviceFacts>& devices() {
  static const auto* const facts = new std::vector(query_devices());
  return *facts;
}

/// Kept for good, since engines hold on to the reference.
const DeviceFacts& part_of(int device, int sm_count) {
  static std::mutex mutex;
  static auto* const parts = new std::map<std::pair<int, int>, DeviceFacts>;
  DeviceFacts facts = devices()[device];
  facts.sm_count = sm_count;
  const std::lock_guard lock(mutex);
  return parts->try_emplace({device, sm_count}, std::move(facts)).first->second;
}

}  // namespace

int device_count() { return static_cast<int>(devices().size()); }

const DeviceFacts& device_facts(int device) {
  if (device < 0 || device >= device_count()) {
    support::refuse("device is cuda:", device, ", but the driver reports ", device_count(),
                    " GPU(s), numbered from 0");
  }
  const DeviceFacts& whole = devices()[device];
  const int limit = SmLimit::of_this_thread();
  return limit == kWholeGpu || limit >= whole.sm_count ? whole : part_of(device, limit);
}

}  // namespace treadle::runtime
