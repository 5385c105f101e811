#include "runtime/device.h"

#include <array>
#include <vector>

#include "runtime/driver.h"
#include "support/text.h"

namespace treadle::runtime {
namespace {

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
          .shared_bytes_per_block = attribute(kSharedBytesPerBlockOptIn),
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

}  // namespace

int device_count() { return static_cast<int>(devices().size()); }

const DeviceFacts& device_facts(int device) {
  if (device < 0 || device >= device_count()) {
    support::refuse("device is cuda:", device, ", but the driver reports ", device_count(),
                    " GPU(s), numbered from 0");
  }
  return devices()[device];
}

}  // namespace treadle::runtime
