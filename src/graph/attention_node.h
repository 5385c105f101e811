#pragma once

#include <vector>

#include "graph/attention.h"
#include "graph/operands.h"
#include "graph/tensors.h"

namespace treadle::graph {

/// Attention as the caller described it.
struct AttentionNode {
  Tensor q, k, v;
  AttentionOptions options;
  AttentionResult result;
  std::optional<SoftmaxTerms> terms = {};
  std::optional<AttentionAmax> amax = {};
};

/// Adds the results of a new node to `tensors`. Checks the handles and nothing else.
AttentionNode add_attention(TensorTable& tensors, Tensor q, Tensor k, Tensor v,
                            const AttentionOptions& options);

std::vector<Tensor> results_of(const AttentionNode& node);

/// Checks the node and completes the descriptions of its arguments and results.
AttentionProblem validate(const AttentionNode& node, TensorTable& tensors);

/// Every tensor that the problem reads or writes.
std::vector<OperandUse> operands_of(const AttentionProblem& problem);

}  // namespace treadle::graph
