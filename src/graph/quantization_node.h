#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "graph/operands.h"
#include "graph/tensors.h"
#include "treadle/quantization.h"

namespace treadle::graph {

struct QuantizeNode {
  Tensor x;
  QuantizeOptions options;
  QuantizeResult result;
};

struct DequantizeNode {
  Tensor values, scales;
  DequantizeOptions options;
  Tensor result;
};

/// The scales and the global scale have the values' batch dims, with stride 0 where they are
/// broadcast. The global scale's last two dims are 1.
struct Quantized {
  Operand values, scales;
  /// Neither side is longer than its axis, unless that is empty.
  ScaleBlock block;
  /// Of the scales' last two dims, which are padded, that of stride 1 is tiled by 4.
  bool is_swizzled = false;
  std::optional<Operand> global_scale = {};
};

struct DequantizeProblem {
  static constexpr std::string_view kName = "dequantize";

  Quantized from;
  Operand result;
};

struct QuantizeProblem {
  static constexpr std::string_view kName = "quantize";

  Operand x;
  Quantized to;
  ScaleRule rule = ScaleRule::kNearest;
  float amax_floor = 0;
  /// Whether the blocks were given more rows than columns. Runs are rotated down the columns then.
  bool has_tall_blocks = false;
  bool computes_global_scale = false;
  std::optional<std::uint16_t> hadamard_signs = {};
};

/// These add the results of a new node to `tensors`. They check the handles and nothing else.
QuantizeNode add_quantize(TensorTable& tensors, Tensor x, const QuantizeOptions& options);
DequantizeNode add_dequantize(TensorTable& tensors, Tensor values, Tensor scales,
                              const DequantizeOptions& options);

std::vector<Tensor> results_of(const QuantizeNode& node);
inline std::vector<Tensor> results_of(const DequantizeNode& node) { return {node.result}; }

QuantizeProblem validate(const QuantizeNode& node, TensorTable& tensors);
DequantizeProblem validate(const DequantizeNode& node, TensorTable& tensors);

void add_uses(std::vector<OperandUse>& uses, const Quantized& tensor);
std::vector<OperandUse> operands_of(const QuantizeProblem& problem);
std::vector<OperandUse> operands_of(const DequantizeProblem& problem);

}  // namespace treadle::graph
