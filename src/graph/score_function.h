// Tensors that depend on `Graph::score`. They are no nodes and have no memory: each keeps the step
// that computes it, and attention collects the steps that its function needs.
#pragma once

#include <optional>
#include <vector>

#include "graph/attention.h"
#include "graph/operands.h"
#include "graph/tensors.h"

namespace treadle::graph {

/// `kind` is kScore or kGradient.
Tensor add_score_argument(TensorTable& tensors, ScoreStep::Kind kind);

/// Checks the handles too.
bool depends_on_scores(const TensorTable& tensors, const std::vector<Tensor>& arguments);

Tensor add_score_position(TensorTable& tensors, int axis, DataType type);
Tensor add_score_call(TensorTable& tensors, Pointwise operation,
                      const std::vector<Tensor>& arguments, const PointwiseOptions& options);

/// Lets a score function repeat an ordinary call, whose result could be as large as the scores.
void note_call(TensorTable& tensors, Tensor result, Pointwise operation,
               const std::vector<Tensor>& arguments, const PointwiseOptions& options);

/// Checks the handles of the options' score function, if any, and marks what it needs.
void mark_score_function(TensorTable& tensors, const AttentionOptions& options);

/// Checks the function against a problem that has its Q, K and V.
ScoreProgram resolve_score_function(TensorTable& tensors, const ScoreFunction& function,
                                    const AttentionProblem& problem);

void add_uses(std::vector<OperandUse>& uses, const ScoreProgram& program);

}  // namespace treadle::graph
