#pragma once

#include "engines/engine.h"
#include "graph/delta_rule_node.h"

namespace treadle::engines {

using DeltaRuleEngine = Engine<graph::DeltaRuleProblem>;
using DeltaRuleBackwardEngine = Engine<graph::DeltaRuleBackwardProblem>;

extern const DeltaRuleEngine kCudaDeltaRule, kCpuDeltaRule;
extern const DeltaRuleBackwardEngine kCudaDeltaRuleBackward, kCpuDeltaRuleBackward;

std::span<const DeltaRuleEngine* const> engines_for(const graph::DeltaRuleProblem& problem);
std::span<const DeltaRuleBackwardEngine* const> engines_for(
    const graph::DeltaRuleBackwardProblem& problem);

}  // namespace treadle::engines
