#pragma once

#include <cstdint>
#include <string>

namespace treadle::runtime {

struct DeviceFacts {
  std::string name;
  /// 90 for compute capability 9.0.
  int capability = 0;
  int sm_count = 0;
  /// The most a block can opt in to.
  int shared_bytes_per_block = 0;
  std::int64_t l2_bytes = 0;
};

/// Opens the driver on first use. Throws if there is none.
int device_count();

/// Opens the driver on first use. Throws if there is no such GPU.
const DeviceFacts& device_facts(int device);

}  // namespace treadle::runtime
