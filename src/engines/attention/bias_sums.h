// The sums in the workspace from which the gradient of a bias is rounded.
#pragma once

#include "attention/backward_parameters.h"
#include "engines/engine.h"
#include "runtime/kernel.h"

namespace treadle::engines::sm90 {

/// All but the addresses.
attention::BiasSums plan_bias_sums(const graph::AttentionBackwardProblem& problem,
                                   const graph::Operand& gradient);

/// `kernel` is that of `BackwardHelper::kBias`. It clears the sums, unless it is to `round` them.
void launch_on_bias_sums(const runtime::Kernel& kernel, const attention::BiasSums& sums,
                         const graph::Operand& gradient, bool round, const Execution& execution);

}  // namespace treadle::engines::sm90
