#pragma once

#include "attention/forward_config.h"
#include "engines/engine.h"

namespace treadle::engines {

extern const AttentionEngine kSm90Attention;

namespace sm90 {

/// The forward kernel alone, in a given configuration. Takes the knobs of its schedule.
std::unique_ptr<Executable> build_forward(const graph::AttentionProblem& problem,
                                          const attention::ForwardConfig& config,
                                          bool values_transposed, int device, Knobs& knobs);

}  // namespace sm90

}  // namespace treadle::engines
