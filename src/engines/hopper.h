// What every engine for Hopper asks of the device.
#pragma once

#include <optional>
#include <string>

#include "runtime/device.h"
#include "runtime/generations.h"
#include "support/text.h"
#include "treadle/plan.h"

namespace treadle::engines::sm90 {

inline std::optional<std::string> decline_device(Device device) {
  if (device.kind != Device::Kind::kCuda) return "it needs tensors on a CUDA device";
  const runtime::DeviceFacts& facts = runtime::device_facts(device.index);
  if (facts.capability != 90) {
    return support::concat(facts.name, " has compute capability ", facts.capability / 10, ".",
                           facts.capability % 10, "; it needs 9.0 (H100, H200)");
  }
  if (facts.shared_bytes_per_block >= runtime::shared_bytes_of(90)) return std::nullopt;
  return support::concat("a block may have only ", facts.shared_bytes_per_block >> 10,
                         " KB of shared memory; it needs all of Hopper's");
}

}  // namespace treadle::engines::sm90
