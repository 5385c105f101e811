// The arguments and results of attention in FP8, MXFP8 and simulated NVFP4.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "graph/attention.h"
#include "graph/operands.h"
#include "graph/tensors.h"

namespace treadle::graph {

std::vector<TensorUse> precision_tensors_of(const AttentionOptions& options);
std::vector<TensorUse> precision_tensors_of(const AttentionBackwardInputs& inputs);

/// Adds what both passes take to a problem that has its other arguments.
void resolve_precision(TensorTable& tensors, const AttentionOptions& options,
                       AttentionProblem& problem);

void resolve_output_scaling(TensorTable& tensors, const AttentionOptions& options,
                            const std::optional<AttentionAmax>& amax, AttentionProblem& problem);

void resolve_gradient_scaling(TensorTable& tensors, const AttentionBackwardInputs& inputs,
                              const std::optional<GradientAmax>& amax,
                              AttentionBackwardProblem& problem);

/// The type of O or of a gradient, given the one that the caller asks for under this name.
DataType narrow_result_type(std::optional<DataType> asked, std::string_view name,
                            const AttentionProblem& problem);

void add_precision_uses(std::vector<OperandUse>& uses, const AttentionProblem& problem);
/// Leaves out those of the forward problem.
void add_precision_uses(std::vector<OperandUse>& uses, const AttentionBackwardProblem& problem);

/// Whether it has block scales or simulates NVFP4.
bool needs_conversion(const AttentionProblem& problem);

}  // namespace treadle::graph
