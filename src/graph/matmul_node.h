#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "codegen/region.h"
#include "graph/operands.h"
#include "graph/tensors.h"
#include "treadle/matmul.h"

namespace treadle::graph {

/// A matmul as the caller described it.
struct MatmulNode {
  Tensor a, b;
  MatmulOptions options;
  Tensor result;
};

/// The id of an epilogue's inputs that are sums of the product, and not in memory.
inline constexpr int kSums = -2;

/// A validated matmul, with the pointwise work that follows it.
struct MatmulProblem {
  static constexpr std::string_view kName = "matmul";

  /// Both have the batch dims of the epilogue, with stride 0 where they are broadcast.
  Operand a, b;
  /// A gated unit multiplies A by two views of B, which start at these elements. Else it is {0}.
  std::vector<std::int64_t> b_offsets = {0};
  /// Has dims (..., M, N) and no fold. Its first inputs are the sums, one for each view of B.
  codegen::Region epilogue;

  [[nodiscard]] int batch_rank() const { return static_cast<int>(a.dims.size()) - 2; }
  [[nodiscard]] std::int64_t rows() const { return a.dims.end()[-2]; }
  [[nodiscard]] std::int64_t columns() const { return b.dims.back(); }
  [[nodiscard]] std::int64_t depth() const { return a.dims.back(); }
  [[nodiscard]] int products() const { return static_cast<int>(b_offsets.size()); }
  [[nodiscard]] DataType sum_type() const { return epilogue.inputs[0].type; }
  [[nodiscard]] std::int64_t batch() const;
  [[nodiscard]] bool has_sums() const {
    return batch() > 0 && rows() > 0 && columns() > 0 && depth() > 0;
  }
};

/// Adds the result of a new node to `tensors`. Checks the handles and nothing else.
MatmulNode add_matmul(TensorTable& tensors, Tensor a, Tensor b, const MatmulOptions& options);

inline std::vector<Tensor> results_of(const MatmulNode& node) { return {node.result}; }

MatmulProblem validate(const MatmulNode& node, TensorTable& tensors);

std::vector<OperandUse> operands_of(const MatmulProblem& problem);

}  // namespace treadle::graph
