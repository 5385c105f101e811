#include <array>

#include "engines/delta_rule/engines.h"

namespace treadle::engines {

std::span<const DeltaRuleEngine* const> engines_for(const graph::DeltaRuleProblem& /*problem*/) {
  static constexpr std::array kEngines = {&kCudaDeltaRule, &kCpuDeltaRule};
  return kEngines;
}

std::span<const DeltaRuleBackwardEngine* const> engines_for(
    const graph::DeltaRuleBackwardProblem& /*problem*/) {
  static constexpr std::array kEngines = {&kCudaDeltaRuleBackward, &kCpuDeltaRuleBackward};
  return kEngines;
}

}  // namespace treadle::engines
