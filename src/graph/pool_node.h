#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "graph/window.h"

namespace treadle::graph {

enum class PoolPass { kForward, kIndices, kBackward };

/// Pooling, the places of its maxima, or its gradient, as the caller described it.
struct PoolNode {
  PoolPass pass;
  Tensor x;
  std::optional<Tensor> output_gradient;
  PoolOptions options;
  Tensor result;
};

/// Every operand has dims (N, C, D, H, W).
struct PoolProblem {
  static constexpr std::string_view kName = "pooling";

  PoolPass pass;
  PoolMode mode;
  WindowAxes axes;
  Operand x;
  std::optional<Operand> output_gradient = {};
  Operand result = {};
};

/// Adds the result of a new node to `tensors`. Checks the handles and nothing else.
PoolNode add_pool(TensorTable& tensors, PoolPass pass, Tensor x,
                  std::optional<Tensor> output_gradient, const PoolOptions& options);

inline std::vector<Tensor> results_of(const PoolNode& node) { return {node.result}; }

PoolProblem validate(const PoolNode& node, TensorTable& tensors);

std::vector<OperandUse> operands_of(const PoolProblem& problem);

}  // namespace treadle::graph
