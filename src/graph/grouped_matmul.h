// The two matmuls whose rows are in groups.
#pragma once

#include "graph/matmul_node.h"

namespace treadle::graph {

/// These add the result of a new node to `tensors`. They check the handles and nothing else.
MatmulNode add_grouped_matmul(TensorTable& tensors, Tensor a, Tensor b, Tensor offsets,
                              const GroupedMatmulOptions& options);
MatmulNode add_weight_gradient(TensorTable& tensors, Tensor a, Tensor b, Tensor offsets,
                               const WeightGradientOptions& options);

/// Completes a problem that has the node's operands as they were given.
void validate_groups(const MatmulNode& node, TensorTable& tensors, MatmulProblem& problem);

}  // namespace treadle::graph
