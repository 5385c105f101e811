// Chooses the route, the heads in a unit and the cuts of a small backward problem together.
#pragma once

#include "engines/attention/sm90_backward_plan.h"

namespace treadle::engines::sm90 {

/// Returns the knobs with the least estimated time, or none if the problem is not small. There each
/// choice by itself is as good.
Knobs search_small_backward(const graph::AttentionBackwardProblem& problem,
                            std::span<const attention::BackwardConfig> passes,
                            const runtime::DeviceFacts& facts);

}  // namespace treadle::engines::sm90
