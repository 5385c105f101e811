#include <array>

#include "engines/delta_rule/chunked.h"
#include "engines/delta_rule/engines.h"

namespace treadle::engines {
namespace {

// A chunk costs the same however few tokens it has.
bool is_mostly_decode(const graph::DeltaRule& problem) {
  constexpr std::int64_t kMostTokens = 8;
  return !problem.is_batch_invariant &&
         problem.q.dims[0] * problem.tokens() <= kMostTokens * problem.sequences();
}

}  // namespace

std::span<const DeltaRuleEngine* const> engines_for(const graph::DeltaRuleProblem& problem) {
  static constexpr std::array kEngines = {&kSm90DeltaRule, &kSm80DeltaRule, &kCudaDeltaRule,
                                          &kCpuDeltaRule};
  static constexpr std::array kForDecode = {&kCudaDeltaRule, &kSm90DeltaRule, &kSm80DeltaRule,
                                            &kCpuDeltaRule};
  return is_mostly_decode(problem) ? kForDecode : kEngines;
}

std::span<const DeltaRuleBackwardEngine* const> engines_for(
    const graph::DeltaRuleBackwardProblem& /*problem*/) {
  static constexpr std::array kEngines = {&kSm90DeltaRuleBackward, &kSm80DeltaRuleBackward,
                                          &kCudaDeltaRuleBackward, &kCpuDeltaRuleBackward};
  return kEngines;
}

}  // namespace treadle::engines
