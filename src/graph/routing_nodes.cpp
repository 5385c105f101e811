#include "graph/routing_nodes.h"

#include "graph/arithmetic_types.h"
#include "graph/groups.h"
#include "graph/results.h"
#include "support/text.h"

namespace treadle::graph {
namespace {

using support::refuse;

Operand choices_of(const Argument& argument) {
  require_matrix(argument, "(tokens, k)");
  if (argument.spec.dims[0] * argument.spec.dims[1] >= kDimLimit) {
    refuse(argument.label, " has dims ", argument.spec.dims, "; the choices must be under 2^30");
  }
  return index_operand(argument);
}

Operand scores_for(const Operand& choices, const Argument& argument) {
  require_float(argument);
  if (argument.spec.dims != choices.dims) {
    refuse(argument.label, " has dims ", argument.spec.dims, "; it needs one for each choice, as ",
           choices.dims);
  }
  return dense_operand(argument);
}

TopKProblem validate_selection(const TopKNode& node, TensorTable& tensors) {
  const Argument scores = argument_of(tensors, node.logits, "scores");
  require_matrix(scores, "(rows, columns)");
  require_float(scores);
  if (node.k < 1 || node.k >= kDimLimit) refuse("k is ", node.k, "; it must be from 1 to 2^30 - 1");
  const std::vector dims = {scores.spec.dims[0], node.k};
  TopKProblem problem = {
      dense_operand(scores),
      row_major_result(tensors, node.result.experts, "indices", DataType::kInt32, dims),
      row_major_result(tensors, node.result.scores, "values", scores.spec.type, dims), false};
  if (node.lengths) {
    problem.lengths = index_vector(argument_of(tensors, *node.lengths, "lengths"), dims[0], "rows");
  }
  return problem;
}

}  // namespace

TopKNode add_top_k(TensorTable& tensors, Tensor logits, std::int64_t k) {
  mark_elements_as_read(tensors, {{"logits", logits}});
  return {logits, k, {add_result(tensors), add_result(tensors)}};
}

SortNode add_sort(TensorTable& tensors, Tensor experts, std::int64_t expert_count,
                  std::optional<Tensor> scores) {
  mark_elements_as_read(tensors, {{"experts", experts}, {"scores", scores}});
  SortedChoices result = {add_result(tensors), add_result(tensors), add_result(tensors)};
  if (scores) result.scores = add_result(tensors);
  return {experts, expert_count, scores, result};
}

CombineNode add_combine(TensorTable& tensors, Tensor x, Tensor rows,
                        const CombineOptions& options) {
  mark_elements_as_read(tensors, {{"x", x}, {"rows", rows}, {"scores", options.scores}});
  return {x, rows, options, add_result(tensors)};
}

std::vector<Tensor> results_of(const TopKNode& node) {
  return {node.result.experts, node.result.scores};
}

std::vector<Tensor> results_of(const SortNode& node) {
  std::vector<Tensor> results = {node.result.offsets, node.result.tokens, node.result.rows};
  if (node.result.scores) results.push_back(*node.result.scores);
  return results;
}

std::vector<Tensor> results_of(const CombineNode& node) { return {node.result}; }

TopKProblem validate(const TopKNode& node, TensorTable& tensors) {
  if (!node.routes) return validate_selection(node, tensors);
  const Argument logits = argument_of(tensors, node.logits, "logits");
  require_matrix(logits, "(tokens, experts)");
  require_float(logits);
  if (node.k < 1 || node.k > logits.spec.dims[1]) {
    refuse("k is ", node.k, "; it must be from 1 to the ", logits.spec.dims[1], " experts of ",
           logits.label);
  }
  const std::vector dims = {logits.spec.dims[0], node.k};
  return {dense_operand(logits),
          row_major_result(tensors, node.result.experts, "experts", DataType::kInt32, dims),
          row_major_result(tensors, node.result.scores, "scores", held_as(logits.spec.type), dims)};
}

SortProblem validate(const SortNode& node, TensorTable& tensors) {
  const Operand experts = choices_of(argument_of(tensors, node.experts, "experts"));
  if (node.expert_count < 0 || node.expert_count >= kDimLimit - 1) {
    refuse("expert_count is ", node.expert_count, "; it must be from 0 to 2^30 - 2");
  }
  const auto integers = [&](Tensor tensor, const char* role, std::vector<std::int64_t> dims) {
    return row_major_result(tensors, tensor, role, DataType::kInt32, std::move(dims));
  };
  const std::int64_t choices = experts.dims[0] * experts.dims[1];
  SortProblem problem = {experts, integers(node.result.offsets, "offsets", {node.expert_count + 1}),
                         integers(node.result.tokens, "tokens", {choices}),
                         integers(node.result.rows, "rows", experts.dims)};
  if (node.scores && node.result.scores) {
    const Operand given = scores_for(experts, argument_of(tensors, *node.scores, "scores"));
    problem.scores = {given, row_major_result(tensors, *node.result.scores, "the sorted scores",
                                              given.type, {choices})};
  }
  return problem;
}

CombineProblem validate(const CombineNode& node, TensorTable& tensors) {
  const Argument x = argument_of(tensors, node.x, "x");
  require_matrix(x, "(rows, columns)");
  require_float(x);
  const Operand rows = choices_of(argument_of(tensors, node.rows, "rows"));
  const DataType type = float_result_type(node.options.type, x.spec.type);
  CombineProblem problem = {
      dense_operand(x), rows,
      row_major_result(tensors, node.result, "the sums", type, {rows.dims[0], x.spec.dims[1]})};
  if (node.options.scores) {
    problem.scores = scores_for(rows, argument_of(tensors, *node.options.scores, "scores"));
  }
  return problem;
}

std::vector<OperandUse> operands_of(const TopKProblem& problem) {
  std::vector<OperandUse> uses = {{problem.routes ? "logits" : "scores", &problem.logits},
                                  {problem.routes ? "experts" : "indices", &problem.experts},
                                  {problem.routes ? "scores" : "values", &problem.scores}};
  if (problem.lengths) uses.push_back({"lengths", &*problem.lengths});
  return uses;
}

std::vector<OperandUse> operands_of(const SortProblem& problem) {
  std::vector<OperandUse> uses = {{"experts", &problem.experts},
                                  {"offsets", &problem.offsets},
                                  {"tokens", &problem.tokens},
                                  {"rows", &problem.rows}};
  if (problem.scores) {
    uses.push_back({"scores", &problem.scores->given});
    uses.push_back({"the sorted scores", &problem.scores->sorted});
  }
  return uses;
}

std::vector<OperandUse> operands_of(const CombineProblem& problem) {
  std::vector<OperandUse> uses = {
      {"x", &problem.x}, {"rows", &problem.rows}, {"the sums", &problem.result}};
  if (problem.scores) uses.push_back({"scores", &*problem.scores});
  return uses;
}

}  // namespace treadle::graph
