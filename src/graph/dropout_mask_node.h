#pragma once

#include <string_view>
#include <vector>

#include "graph/attention.h"
#include "graph/operands.h"
#include "graph/tensors.h"

namespace treadle::graph {

struct DropoutMaskNode {
  Dropout dropout;
  std::vector<std::int64_t> dims;
  Tensor result;
};

struct DropoutMaskProblem {
  static constexpr std::string_view kName = "dropout mask";

  /// Here the probability may be 0.
  DropoutOperands dropout;
  /// float32 of rank 4.
  Operand mask;
};

/// Adds the result of a new node to `tensors`. Checks the handles and nothing else.
DropoutMaskNode add_dropout_mask(TensorTable& tensors, const Dropout& dropout,
                                 std::vector<std::int64_t> dims);

std::vector<Tensor> results_of(const DropoutMaskNode& node);

DropoutMaskProblem validate(const DropoutMaskNode& node, TensorTable& tensors);

std::vector<OperandUse> operands_of(const DropoutMaskProblem& problem);

}  // namespace treadle::graph
