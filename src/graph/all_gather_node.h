#pragma once

#include <string_view>
#include <vector>

#include "graph/operands.h"
#include "graph/tensors.h"

namespace treadle::graph {

struct AllGatherNode {
  Tensor x;
  std::vector<Tensor> mailboxes;
  Tensor result;
};

/// All are float32.
struct AllGatherProblem {
  static constexpr std::string_view kName = "all-gather";

  /// (N), with N below 2^30.
  Operand x;
  /// P of them, each (P, 2 * N) and contiguous.
  std::vector<Operand> mailboxes;
  /// (P, N).
  Operand gathered;
};

/// Adds the result of a new node to `tensors`. Checks the handles and nothing else.
AllGatherNode add_all_gather(TensorTable& tensors, Tensor x, std::vector<Tensor> mailboxes);

/// The mailboxes are among them.
std::vector<Tensor> results_of(const AllGatherNode& node);

AllGatherProblem validate(const AllGatherNode& node, TensorTable& tensors);

std::vector<OperandUse> operands_of(const AllGatherProblem& problem);

/// The inputs that it writes in place.
std::vector<const Operand*> updated_by(const AllGatherProblem& problem);

}  // namespace treadle::graph
