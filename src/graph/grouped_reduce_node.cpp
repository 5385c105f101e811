#include "graph/grouped_reduce_node.h"

#include "graph/groups.h"
#include "graph/pointwise.h"
#include "graph/results.h"
#include "support/text.h"

namespace treadle::graph {
namespace {

using codegen::Fold;
using support::refuse;

Fold fold_of(Reduction mode) {
  if (mode == Reduction::kSum) return Fold::kSum;
  if (mode == Reduction::kMin) return Fold::kMin;
  if (mode == Reduction::kMax) return Fold::kMax;
  if (mode == Reduction::kAbsMax) return Fold::kMaxFromZero;
  refuse("mode is ", name_of(mode), "; over groups it must be sum, min, max or abs_max");
}

}  // namespace

GroupedReduceNode add_grouped_reduce(TensorTable& tensors, Reduction mode, Tensor x, Tensor offsets,
                                     const GroupedReduceOptions& options) {
  mark_elements_as_read(
      tensors,
      {{"x", x}, {"offsets", offsets}, {"gather", options.gather}, {"weights", options.weights}});
  return {mode, x, offsets, options, add_result(tensors)};
}

GroupedReduceProblem validate(const GroupedReduceNode& node, TensorTable& tensors) {
  const GroupedReduceOptions& options = node.options;
  const Argument x = argument_of(tensors, node.x, "x");
  require_matrix(x, "(rows, columns)");
  if (!is_float8(x.spec.type)) require_float(x);
  GroupedReduceProblem problem = {.fold = fold_of(node.mode),
                                  .x = dense_operand(x),
                                  .groups = groups_of(tensors, node.offsets, options.offsets),
                                  .over_columns = options.over_columns};
  problem.groups.gather_a = row_indices_of(tensors, options.gather, "gather", x.spec.dims[0]);
  if (options.weights) {
    const Argument weights = argument_of(tensors, *options.weights, "weights");
    require_float(weights);
    if (weights.spec.dims != std::vector{problem.rows()}) {
      refuse(weights.label, " has dims ", weights.spec.dims, "; it needs one for each row, as (",
             problem.rows(), ")");
    }
    problem.weights = dense_operand(weights);
  }
  problem.result = row_major_result(
      tensors, node.result, "the totals", float_result_type(options.type, held_as(x.spec.type)),
      {problem.groups.count, options.over_columns ? 1 : x.spec.dims[1]});
  return problem;
}

std::vector<OperandUse> operands_of(const GroupedReduceProblem& problem) {
  std::vector<OperandUse> uses = {{"x", &problem.x}, {"the totals", &problem.result}};
  add_uses(uses, problem.groups);
  if (problem.weights) uses.push_back({"weights", &*problem.weights});
  return uses;
}

}  // namespace treadle::graph
