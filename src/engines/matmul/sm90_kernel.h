#pragma once

#include "engines/matmul/sm90_tiles.h"
#include "engines/pointwise/cuda_program.h"
#include "runtime/kernel.h"

namespace treadle::engines::sm90 {

/// The kernel for a problem whose operands TMA can read, with its epilogue as the device sees it.
struct MatmulKernel {
  matmul::Config config;
  DeviceProgram program;
  runtime::KernelRequest request;

  MatmulKernel(const graph::MatmulProblem& problem, const matmul::Config& tiles);
};

}  // namespace treadle::engines::sm90
