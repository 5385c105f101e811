// The kernels that the engines choose for a problem, found without a GPU.
#pragma once

#include "graph/conv_node.h"
#include "runtime/device.h"
#include "runtime/kernel.h"
#include "treadle/plan.h"

namespace treadle::engines::convolution {

runtime::KernelSource sm90_kernel(const graph::ConvProblem& problem, int sm_count);
runtime::KernelSource sm80_kernel(const graph::ConvProblem& problem,
                                  const runtime::DeviceFacts& device, Knobs knobs);
runtime::KernelSource depthwise_kernel(const graph::ConvProblem& problem, int capability);

}  // namespace treadle::engines::convolution
