// What to compile for, when the GPU may be newer than NVRTC.
#pragma once

#include <string>

#include "runtime/nvrtc.h"

namespace treadle::runtime {

struct Target {
  /// For `--gpu-architecture`.
  std::string architecture;
  /// The result is PTX, which the driver compiles as it loads it.
  bool is_ptx = false;
};

/// `wanted` itself, such as "sm_103", if this NVRTC knows it.
Target target_for(const Nvrtc& api, const std::string& wanted);

}  // namespace treadle::runtime
