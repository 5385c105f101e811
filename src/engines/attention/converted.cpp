#include "engines/engine.h"
#include "graph/attention_precision.h"

namespace treadle::engines {

std::span<const AttentionEngine* const> engines_for(const graph::AttentionProblem& problem) {
  return graph::needs_conversion(problem) ? attention_engines().first(0) : attention_engines();
}

std::span<const AttentionBackwardEngine* const> engines_for(
    const graph::AttentionBackwardProblem& problem) {
  const auto engines = attention_backward_engines();
  return graph::needs_conversion(problem.forward) ? engines.first(0) : engines;
}

}  // namespace treadle::engines
