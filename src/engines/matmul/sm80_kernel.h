#pragma once

#include "engines/matmul/sm80_tiles.h"
#include "engines/pointwise/cuda_program.h"
#include "runtime/kernel.h"

namespace treadle::engines::sm80 {

/// The kernel for a problem whose operands are readable, or are computed as the tiling says.
struct MatmulKernel {
  matmul_sm80::Config config;
  /// The epilogue and then any prologues, in the order of their operands in a launch.
  std::vector<DeviceProgram> programs;
  runtime::KernelRequest request;

  MatmulKernel(const graph::MatmulProblem& problem, const Tiling& tiling, int capability);
};

}  // namespace treadle::engines::sm80
