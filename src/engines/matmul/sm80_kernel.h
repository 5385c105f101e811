#pragma once

#include "engines/matmul/sm80_operands.h"
#include "engines/matmul/sm80_tiles.h"
#include "engines/pointwise/cuda_program.h"
#include "matmul_sm80/windows.h"
#include "runtime/kernel.h"

namespace treadle::engines::sm80 {

/// Makes the left side the windows of an image. Of its strides only the batch's count.
struct ImageWindows {
  matmul_sm80::Windows parameters;
  /// Whether a window is a line.
  bool along_depth;
  /// Makes the image, if the tiling computes that side.
  std::optional<Prologue> prologue;
};

/// The kernel for a problem whose operands are readable, or are computed as the tiling says.
struct MatmulKernel {
  matmul_sm80::Config config;
  /// The epilogue and then any prologues, in the order of their operands in a launch.
  std::vector<DeviceProgram> programs;
  runtime::KernelRequest request;

  MatmulKernel(const graph::MatmulProblem& problem, const Tiling& tiling, int capability,
               const ImageWindows* windows = nullptr);
};

}  // namespace treadle::engines::sm80
