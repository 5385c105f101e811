// What the token-by-token engines offer beside themselves.
#pragma once

#include <memory>

#include "engines/delta_rule/engines.h"
#include "runtime/kernel.h"

namespace treadle::engines {

/// What the "cuda" engines compile. `capability` is 90 for compute capability 9.0.
runtime::KernelSource cuda_source(const graph::DeltaRuleProblem& problem, int capability);
runtime::KernelSource cuda_source(const graph::DeltaRuleBackwardProblem& problem, int capability);

/// Adds to a GPU engine's work the zeros that tokens of no sequence get.
std::unique_ptr<Executable> with_margins_zeroed(const graph::DeltaRuleProblem& problem,
                                                Device device, std::unique_ptr<Executable> work);
std::unique_ptr<Executable> with_margins_zeroed(const graph::DeltaRuleBackwardProblem& problem,
                                                Device device, std::unique_ptr<Executable> work);

}  // namespace treadle::engines
