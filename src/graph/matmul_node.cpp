#include "graph/matmul_node.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "graph/grouped_matmul.h"
#include "graph/groups.h"
#include "graph/results.h"
#include "support/text.h"

namespace treadle::graph {
namespace {

using support::refuse;

// One more dim must be left to count the parts of a split sum.
constexpr std::size_t kMostRank = 7;

bool is_integer(DataType type) { return !is_float(type) && !is_float8(type); }

Operand matrix_operand(const Argument& argument) {
  const std::vector<std::int64_t>& dims = argument.spec.dims;
  if (dims.size() < 2 || dims.size() > kMostRank) {
    refuse(argument.label, " has dims ", dims, "; a matmul takes from 2 to ", kMostRank);
  }
  if (std::max(dims.back(), dims.end()[-2]) >= kDimLimit) {
    refuse(argument.label, " has dims ", dims, "; rows and columns must be fewer than 2^30");
  }
  if (is_integer(argument.spec.type) && size_of(argument.spec.type) > 1) {
    refuse(argument.label, " has type ", name_of(argument.spec.type),
           "; a matmul takes floats, and integers of 8 bits");
  }
  return dense_operand(argument);
}

}  // namespace

DataType sum_type_of(DataType a, DataType b) {
  if (a == DataType::kFloat64 || b == DataType::kFloat64) return DataType::kFloat64;
  return is_integer(a) && is_integer(b) ? DataType::kInt32 : DataType::kFloat32;
}

std::int64_t MatmulProblem::batch() const {
  return std::reduce(a.dims.begin(), a.dims.end() - 2, std::int64_t{1}, std::multiplies());
}

MatmulNode add_matmul(TensorTable& tensors, Tensor a, Tensor b, const MatmulOptions& options) {
  tensors.check_handle(a, "a");
  tensors.check_handle(b, "b");
  tensors[a.id].is_read = tensors[b.id].is_read = true;
  return {a, b, options, add_result(tensors)};
}

MatmulProblem validate(const MatmulNode& node, TensorTable& tensors) {
  const Argument a = argument_of(tensors, node.a, "a");
  const Argument b = argument_of(tensors, node.b, "b");
  MatmulProblem problem = {.a = matrix_operand(a), .b = matrix_operand(b), .epilogue = {}};
  problem.allows_tf32 = node.options.allow_tf32;
  if (node.grouping) {
    validate_groups(node, tensors, problem);
    return problem;
  }
  const auto refuse_dims = [&](const char* reason) {
    refuse(a.label, " has dims ", a.spec.dims, " and ", b.label, " has ", b.spec.dims, reason);
  };
  if (problem.depth() != problem.b.dims.end()[-2]) {
    refuse_dims("; the columns of the first must be as many as the rows of the second");
  }
  pad_to_rank(problem.a, problem.b.dims.size());
  pad_to_rank(problem.b, problem.a.dims.size());
  for (int axis = 0; axis < problem.batch_rank(); ++axis) {
    std::int64_t& of_a = problem.a.dims[axis];
    std::int64_t& of_b = problem.b.dims[axis];
    if (of_a != of_b && of_a != 1 && of_b != 1) {
      refuse_dims("; before the last two, each must be equal or 1");
    }
    of_a = of_b = of_a == 1 ? of_b : of_a;
  }

  std::vector<std::int64_t> dims = problem.a.dims;
  dims.back() = problem.columns();
  std::vector<int> row_major(dims.size());
  std::iota(row_major.begin(), row_major.end(), 0);
  const DataType sums = sum_type_of(problem.a.type, problem.b.type);
  const Operand result = dense_operand(describe_result(tensors, node.result, "the product",
                                                       node.options.type.value_or(sums), dims,
                                                       tensors[node.result.id].layout, row_major));

  codegen::Region& epilogue = problem.epilogue;
  epilogue.dims = dims;
  epilogue.inputs = {{{kSums, sums, dims, std::vector<std::int64_t>(dims.size())}}};
  epilogue.outputs = {{result}};
  epilogue.expression.add_result(convert(epilogue.expression.input(0, sums), result.type));
  return problem;
}

std::vector<OperandUse> operands_of(const MatmulProblem& problem) {
  std::vector<OperandUse> uses;
  const auto add = [&uses](OperandUse own, const std::optional<codegen::Region>& prologue) {
    if (!prologue) return uses.push_back(own);
    for (const OperandUse& use : operands_of(*prologue)) {
      if (use.operand != prologue->outputs.data()) uses.push_back(use);
    }
  };
  add({"a", &problem.a}, problem.a_prologue);
  add({"b", &problem.b}, problem.b_prologue);
  if (problem.groups) add_uses(uses, *problem.groups);
  for (const OperandUse& use : operands_of(problem.epilogue)) {
    if (use.operand->id != kSums && use.operand->id != kUnstored) uses.push_back(use);
  }
  if (problem.a_scales) uses.push_back({"the scales of a", &problem.a_scales->scales});
  if (problem.b_scales) uses.push_back({"the scales of b", &problem.b_scales->scales});
  if (problem.quantized) add_uses(uses, problem.quantized->to);
  return uses;
}

}  // namespace treadle::graph
