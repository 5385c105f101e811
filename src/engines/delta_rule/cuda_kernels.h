// The token-by-token kernels that a delta rule compiles.
#pragma once

#include "delta_rule_recurrent/parameters.h"
#include "graph/delta_rule_node.h"
#include "runtime/kernel.h"
#include "treadle/plan.h"

namespace treadle::engines::stepwise {

/// Takes the knob `warps`, and refuses any other.
recurrent::Config config_of(const graph::DeltaRuleProblem& problem, const Knobs& knobs = {});
recurrent::Config config_of(const graph::DeltaRuleBackwardProblem& problem,
                            const Knobs& knobs = {});

/// `capability` is 90 for compute capability 9.0.
runtime::KernelSource source_of(const recurrent::Config& config, bool is_forward, int capability);

/// Whether the operand is a state, or a state's gradient.
bool is_state(const graph::DeltaRuleProblem& problem, const graph::Operand& operand);
bool is_state(const graph::DeltaRuleBackwardProblem& problem, const graph::Operand& operand);

}  // namespace treadle::engines::stepwise
