#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "graph/attention.h"
#include "graph/operands.h"
#include "graph/tensors.h"

namespace treadle::graph {

/// A merge as the caller described it.
struct MergeNode {
  std::vector<AttentionResult> parts;
  AttentionResult result;
};

/// A validated merge. The first part's output says which rows there are.
struct MergeProblem {
  static constexpr std::string_view kName = "merge";

  struct Part {
    SequenceOperand output;
    /// Rank 3. Its type is that of the arithmetic.
    SequenceOperand lse;
  };

  std::vector<Part> parts;
  SequenceOperand output;
  std::optional<SequenceOperand> lse;
};

/// Adds the results of a new node to `tensors`. Checks the handles and nothing else.
MergeNode add_merge(TensorTable& tensors, const std::vector<AttentionResult>& parts);

std::vector<Tensor> results_of(const MergeNode& node);

MergeProblem validate(const MergeNode& node, TensorTable& tensors);

std::vector<OperandUse> operands_of(const MergeProblem& problem);

}  // namespace treadle::graph
