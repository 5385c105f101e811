#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "graph/matmul_node.h"
#include "graph/window.h"

namespace treadle::graph {

/// Which of Y, X and the filter is computed from the other two.
enum class ConvPass { kForward, kDataGradient, kWeightGradient };

/// A convolution or one of its gradients, as the caller described it.
struct ConvNode {
  ConvPass pass;
  /// One of them is the result.
  Tensor x, weight, y;
  /// Of a gradient.
  std::vector<std::int64_t> result_dims;
  ConvOptions options;
  Tensor result;
};

/// A validated convolution, with the pointwise work that follows it.
///
/// Everything has six dims: an image (N, G, C / G, D, H, W), and the filter (G, K / G, C / G, T, R,
/// S). A filter that is flipped has negative strides.
struct ConvProblem {
  static constexpr std::string_view kName = "convolution";

  ConvPass pass;
  /// The one that the pass computes has the id `kSums`.
  codegen::Access x, weight, y;
  WindowAxes axes;
  /// Its first input is the sums. That of a weight gradient only stores them.
  codegen::Region epilogue;
  /// As the graph has it.
  Operand result;
  bool allows_tf32 = false;
  /// The work that makes the source, as for a matmul's operand. Only `sm80` is given one.
  std::optional<codegen::Region> prologue = {};

  [[nodiscard]] std::int64_t images() const { return x.dims[0]; }
  [[nodiscard]] std::int64_t groups() const { return x.dims[1]; }
  [[nodiscard]] std::int64_t taps() const { return product_of(axes, &WindowAxis::taps); }
  [[nodiscard]] DataType sum_type() const { return epilogue.inputs[0].type; }
  /// The image that the windows are on, and what they are multiplied by.
  [[nodiscard]] const codegen::Access& source() const {
    return pass == ConvPass::kDataGradient ? y : x;
  }
  [[nodiscard]] const codegen::Access& factor() const {
    return pass == ConvPass::kWeightGradient ? y : weight;
  }
};

/// Gives an image its six dims.
void split_groups(Operand& image, std::int64_t groups);

/// Adds the result of a new node to `tensors`. Checks the handles and nothing else.
ConvNode add_conv(TensorTable& tensors, ConvNode node);

inline std::vector<Tensor> results_of(const ConvNode& node) { return {node.result}; }

ConvProblem validate(const ConvNode& node, TensorTable& tensors);

std::vector<OperandUse> operands_of(const ConvProblem& problem);

}  // namespace treadle::graph
