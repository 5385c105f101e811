#pragma once

#include "engines/matmul/narrow_tiles.h"
#include "engines/pointwise/cuda_program.h"
#include "runtime/kernel.h"

namespace treadle::engines {

/// The kernel for a problem whose A has aligned rows of 16-bit elements, with its epilogue.
struct NarrowKernel {
  DeviceProgram program;
  runtime::KernelRequest request;

  NarrowKernel(const graph::MatmulProblem& problem, narrow::Config config);
};

}  // namespace treadle::engines
