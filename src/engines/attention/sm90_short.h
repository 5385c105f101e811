// Sends many heads of short sequences to the kernels of attention_short/.
#pragma once

#include "engines/engine.h"

namespace treadle::engines::sm90 {

/// `build` makes the plan for all other problems. The knob `short` overrides the choice.
std::unique_ptr<Executable> build_short_or(decltype(AttentionEngine::build) build,
                                           const graph::AttentionProblem& problem, Device device,
                                           const Knobs& knobs);
std::unique_ptr<Executable> build_short_or(decltype(AttentionBackwardEngine::build) build,
                                           const graph::AttentionBackwardProblem& problem,
                                           Device device, const Knobs& knobs);

/// An engine's `build`, from one for longer sequences.
template <auto kBuild, class Problem>
std::unique_ptr<Executable> with_short_route(const Problem& problem, Device device,
                                             const Knobs& knobs) {
  return build_short_or(kBuild, problem, device, knobs);
}

}  // namespace treadle::engines::sm90
