// The choice of experts, the sort of the choices, and the sum that undoes it.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "graph/operands.h"
#include "graph/tensors.h"
#include "treadle/routing.h"

namespace treadle::graph {

struct TopKNode {
  Tensor logits;
  std::int64_t k;
  /// Without `routes`, the indices and values of a `TopK`.
  Routing result;
  bool routes = true;
  std::optional<Tensor> lengths = {};
};

struct TopKProblem {
  static constexpr std::string_view kName = "top-k";

  Operand logits, experts, scores;
  /// Whether it gives a `Routing`, or else a `TopK`.
  bool routes = true;
  std::optional<Operand> lengths = {};
};

struct SortNode {
  Tensor experts;
  std::int64_t expert_count;
  std::optional<Tensor> scores;
  SortedChoices result;
};

struct SortProblem {
  static constexpr std::string_view kName = "sort by expert";

  struct Scores {
    Operand given, sorted;
  };

  Operand experts, offsets, tokens, rows;
  std::optional<Scores> scores = {};

  [[nodiscard]] std::int64_t expert_count() const { return offsets.dims[0] - 1; }
  [[nodiscard]] std::int64_t choices() const { return tokens.dims[0]; }
};

struct CombineNode {
  Tensor x, rows;
  CombineOptions options;
  Tensor result;
};

struct CombineProblem {
  static constexpr std::string_view kName = "combine";

  Operand x, rows, result;
  std::optional<Operand> scores = {};
};

/// These add the results of a new node to `tensors`. They check the handles and nothing else.
TopKNode add_top_k(TensorTable& tensors, Tensor logits, std::int64_t k);
SortNode add_sort(TensorTable& tensors, Tensor experts, std::int64_t expert_count,
                  std::optional<Tensor> scores);
CombineNode add_combine(TensorTable& tensors, Tensor x, Tensor rows, const CombineOptions& options);

std::vector<Tensor> results_of(const TopKNode& node);
std::vector<Tensor> results_of(const SortNode& node);
std::vector<Tensor> results_of(const CombineNode& node);

TopKProblem validate(const TopKNode& node, TensorTable& tensors);
SortProblem validate(const SortNode& node, TensorTable& tensors);
CombineProblem validate(const CombineNode& node, TensorTable& tensors);

std::vector<OperandUse> operands_of(const TopKProblem& problem);
std::vector<OperandUse> operands_of(const SortProblem& problem);
std::vector<OperandUse> operands_of(const CombineProblem& problem);

}  // namespace treadle::graph
