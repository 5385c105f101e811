#pragma once

#include <optional>
#include <string>

#include "graph/attention.h"
#include "treadle/plan.h"

namespace treadle::engines::sm90 {

/// Why the Hopper kernel cannot serve the problem, and what would work; nothing if it can.
std::optional<std::string> decline(const graph::AttentionProblem& problem, Device device);

std::optional<std::string> decline_backward(const graph::AttentionBackwardProblem& problem,
                                            Device device);

}  // namespace treadle::engines::sm90
