// The portable matmul kernel alone, for an operation that has prepared its operands.
#pragma once

#include <memory>

#include "engines/matmul/sm80_kernel.h"

namespace treadle::engines::sm80 {

/// Takes what MatmulKernel does.
std::unique_ptr<Executable> launch_matmul(const graph::MatmulProblem& problem, const Tiling& tiling,
                                          int device, const ImageWindows* windows = nullptr);

}  // namespace treadle::engines::sm80
