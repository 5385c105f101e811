#pragma once

#include "engines/matmul/sm80_tiles.h"
#include "engines/pointwise/cuda_program.h"
#include "runtime/kernel.h"

namespace treadle::engines::sm80 {

/// The kernel for a problem whose operands cp.async can read, with its epilogue as the device sees
/// it.
struct MatmulKernel {
  matmul_sm80::Config config;
  DeviceProgram epilogue;
  runtime::KernelRequest request;

  MatmulKernel(const graph::MatmulProblem& problem, const Tiling& tiling, int capability);
};

}  // namespace treadle::engines::sm80
