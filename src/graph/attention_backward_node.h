// The backward pass of attention. Each function does as its namesake in attention_node.h.
#pragma once

#include <vector>

#include "graph/attention.h"
#include "graph/operands.h"
#include "graph/tensors.h"

namespace treadle::graph {

struct AttentionBackwardNode {
  AttentionBackwardInputs inputs;
  AttentionOptions options;
  AttentionGradients result;
  std::optional<GradientAmax> amax = {};
};

AttentionBackwardNode add_attention_backward(TensorTable& tensors,
                                             const AttentionBackwardInputs& inputs,
                                             const AttentionOptions& options);

std::vector<Tensor> results_of(const AttentionBackwardNode& node);

AttentionBackwardProblem validate(const AttentionBackwardNode& node, TensorTable& tensors);

std::vector<OperandUse> operands_of(const AttentionBackwardProblem& problem);

}  // namespace treadle::graph
