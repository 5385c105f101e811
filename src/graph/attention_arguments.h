// What both passes of attention take: Q, K, V and the options.
#pragma once

#include <vector>

#include "graph/attention.h"
#include "graph/operands.h"
#include "graph/tensors.h"

namespace treadle::graph {

std::vector<TensorUse> tensors_of(Tensor q, Tensor k, Tensor v, const AttentionOptions& options);

/// Checks the arguments, and gives a problem that lacks only its output and LSE.
AttentionProblem resolve_arguments(TensorTable& tensors, Tensor q_tensor, Tensor k_tensor,
                                   Tensor v_tensor, const AttentionOptions& options);

/// The type of scores and of LSE.
DataType score_type(const AttentionProblem& problem);

}  // namespace treadle::graph
