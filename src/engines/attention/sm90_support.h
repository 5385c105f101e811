#pragma once

#include <optional>
#include <string>

#include "graph/attention.h"
#include "treadle/plan.h"

namespace treadle::engines::sm90 {

/// For a kernel with neither mask plans nor SiLU weights. `decline` asks it for heads above 256 and
/// for an FP8 Q.
std::optional<std::string> decline_policies(const graph::AttentionProblem& problem);

/// Why the Hopper kernel cannot serve the problem, and what would work; nothing if it can.
/// `widest` is the largest head size.
std::optional<std::string> decline(const graph::AttentionProblem& problem, Device device,
                                   int widest = 256);

/// The same without the checks of the device and of Q's type.
std::optional<std::string> decline_but_for_type(const graph::AttentionProblem& problem, int widest);
/// The part of that which the sm80 engines share: layouts, counts and scales.
std::optional<std::string> decline_operands(const graph::AttentionProblem& problem, int widest);

/// What a backward pass asks beyond its forward pass.
std::optional<std::string> decline_gradients(const graph::AttentionBackwardProblem& problem,
                                             int widest);

std::optional<std::string> decline_backward(const graph::AttentionBackwardProblem& problem,
                                            Device device, int widest);
inline std::optional<std::string> decline_backward(const graph::AttentionBackwardProblem& problem,
                                                   Device device) {
  return decline_backward(problem, device, 256);
}

}  // namespace treadle::engines::sm90
