#pragma once

#include "planner/steps.h"
#include "treadle/plan.h"

namespace treadle::planner {

/// Gives each convolution the region that only makes its image, if the engine that will run it
/// takes prologues. It comes after any other absorbing.
void absorb_conv_prologues(const graph::TensorTable& tensors, std::vector<Step>& steps,
                           const PlanOptions& options);

}  // namespace treadle::planner
