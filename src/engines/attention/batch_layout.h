#pragma once

#include "attention/sequence.h"
#include "engines/engine.h"

namespace treadle::engines {

/// The problem's layout with this execution's addresses filled in.
attention::BatchLayout batch_layout(const graph::AttentionProblem& problem,
                                    const Execution& execution);

}  // namespace treadle::engines
