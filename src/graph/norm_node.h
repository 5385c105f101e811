// Norms have no problem of their own: the planner rewrites them as reductions and pointwise work.
#pragma once

#include <vector>

#include "graph/tensors.h"
#include "graph/views.h"
#include "treadle/norm.h"

namespace treadle::graph {

struct NormNode {
  Tensor x;
  NormOptions options;
  NormResult result;
};

struct NormBackwardNode {
  NormBackwardInputs inputs;
  NormBackwardOptions options;
  NormGradients result;
};

/// These add the results of a new node to `tensors`. They check the handles and nothing else.
NormNode add_norm(TensorTable& tensors, Tensor x, const NormOptions& options);
NormBackwardNode add_norm_backward(TensorTable& tensors, const NormBackwardInputs& inputs,
                                   const NormBackwardOptions& options);

std::vector<Tensor> results_of(const NormNode& node);
std::vector<Tensor> results_of(const NormBackwardNode& node);

inline const char* name_of(const NormNode& /*node*/) { return "norm"; }
inline const char* name_of(const NormBackwardNode& /*node*/) { return "norm_backward"; }

/// These check the node and complete the descriptions of its arguments and its results.
void describe(const NormNode& node, TensorTable& tensors);
void describe(const NormBackwardNode& node, TensorTable& tensors);

/// The dims of x, with 1 for each of the axes. Throws InvalidArgument for a wrong list.
Dims statistics_dims(const Label& x, const Dims& dims, const std::vector<int>& axes);

}  // namespace treadle::graph
