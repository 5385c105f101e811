#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "graph/matmul_node.h"
#include "treadle/pointwise.h"
#include "treadle/routing.h"

namespace treadle::graph {

/// A reduction of each group's rows, as the caller described it.
struct GroupedReduceNode {
  Reduction mode;
  Tensor x, offsets;
  GroupedReduceOptions options;
  Tensor result;
};

struct GroupedReduceProblem {
  static constexpr std::string_view kName = "grouped reduction";

  /// kSum, kMin, kMax, or kMaxFromZero, which is of the magnitudes.
  codegen::Fold fold;
  Operand x;
  /// X's gather is `gather_a`.
  Groups groups;
  std::optional<Operand> weights = {};
  bool over_columns = false;
  Operand result = {};

  [[nodiscard]] std::int64_t rows() const {
    return (groups.gather_a ? groups.gather_a->indices : x).dims[0];
  }
};

/// Adds the result of a new node to `tensors`. Checks the handles and nothing else.
GroupedReduceNode add_grouped_reduce(TensorTable& tensors, Reduction mode, Tensor x, Tensor offsets,
                                     const GroupedReduceOptions& options);

inline std::vector<Tensor> results_of(const GroupedReduceNode& node) { return {node.result}; }

GroupedReduceProblem validate(const GroupedReduceNode& node, TensorTable& tensors);

std::vector<OperandUse> operands_of(const GroupedReduceProblem& problem);

}  // namespace treadle::graph
