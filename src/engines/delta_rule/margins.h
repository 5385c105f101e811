// The tokens before a packed batch's first sequence, and after its last.
#pragma once

#include <memory>

#include "engines/engine.h"
#include "graph/delta_rule_node.h"

namespace treadle::engines {

/// Adds to a GPU engine's work the zeros that tokens of no sequence get.
std::unique_ptr<Executable> with_margins_zeroed(const graph::DeltaRuleProblem& problem,
                                                Device device, std::unique_ptr<Executable> work);
std::unique_ptr<Executable> with_margins_zeroed(const graph::DeltaRuleBackwardProblem& problem,
                                                Device device, std::unique_ptr<Executable> work);

}  // namespace treadle::engines
