#include "graph/grouped_matmul.h"

#include "graph/groups.h"
#include "graph/results.h"
#include "support/text.h"

namespace treadle::graph {
namespace {

using codegen::Value;
using support::refuse;

std::int64_t rows_taken(const Operand& operand, const std::optional<RowIndices>& gather) {
  return (gather ? gather->indices : operand).dims[0];
}

/// A matrix that is the same for each of `count` batch entries, with so many rows.
Operand repeated(const Operand& matrix, std::int64_t count, std::int64_t rows) {
  return {matrix.id,
          matrix.type,
          {count, rows, matrix.dims[1]},
          {0, matrix.strides[0], matrix.strides[1]}};
}

Value add_input(codegen::Region& epilogue, DataType type, int id,
                std::vector<std::int64_t> strides) {
  epilogue.inputs.push_back({{id, type, epilogue.dims, std::move(strides)}});
  return epilogue.expression.input(static_cast<int>(epilogue.inputs.size()) - 1, type);
}

Value per_expert(codegen::Region& epilogue, const Argument& argument) {
  const std::int64_t experts = epilogue.dims[0];
  const std::int64_t columns = epilogue.dims[2];
  const Operand operand = dense_operand(argument);
  if (!broadcasts_to(operand, {experts, columns})) {
    refuse(argument.label, " has dims ", operand.dims, "; it must be (", experts, ", ", columns,
           "), or have 1 for either");
  }
  return add_input(epilogue, operand.type, operand.id, {operand.strides[0], 0, operand.strides[1]});
}

/// `dims` are the result's, which may lack the epilogue's first.
void store(const MatmulNode& node, TensorTable& tensors, codegen::Region& epilogue, Value value,
           const std::vector<std::int64_t>& dims) {
  const DataType type = node.options.type.value_or(codegen::held_as(value.type()));
  Operand result = row_major_result(tensors, node.result, "the product", type, dims);
  pad_to_rank(result, 3);
  result.dims = epilogue.dims;
  epilogue.outputs = {{result}};
  epilogue.expression.add_result(convert(value, type));
}

void complete(const MatmulNode& node, const GroupedMatmulOptions& options, TensorTable& tensors,
              MatmulProblem& problem) {
  const Argument a = argument_of(tensors, node.a, "a");
  const Argument b = argument_of(tensors, node.b, "b");
  require_matrix(a, "(rows, K)");
  if (b.spec.dims.size() != 3) {
    refuse(b.label, " has dims ", b.spec.dims, "; it must be (experts, K, N)");
  }
  if (a.spec.dims[1] != b.spec.dims[1]) {
    refuse(a.label, " has dims ", a.spec.dims, " and ", b.label, " has ", b.spec.dims,
           "; the columns of the first must be as many as the rows of each expert");
  }
  const std::int64_t experts = b.spec.dims[0];
  Groups groups = groups_of(tensors, node.grouping->offsets, options.offsets);
  if (experts == 0 ? groups.count > 0 : groups.count % experts != 0) {
    refuse("offsets has ", groups.offsets.dims[0], " entries, which as ",
           options.offsets == GroupOffsets::kStarts ? "starts" : "bounds", " make ", groups.count,
           " groups; that must be a multiple of the ", experts, " experts of ", b.label);
  }
  groups.gather_a = row_indices_of(tensors, options.gather, "gather", a.spec.dims[0]);
  const std::int64_t rows = rows_taken(problem.a, groups.gather_a);
  const std::int64_t result_rows = options.result_rows.value_or(rows);
  if (options.result_rows && (!options.scatter || result_rows < 0 || result_rows >= kDimLimit)) {
    refuse("result_rows is ", result_rows, "; it needs scatter, and must be from 0 to 2^30 - 1");
  }
  groups.scatter = row_indices_of(tensors, options.scatter, "scatter", result_rows);
  if (groups.scatter && groups.scatter->indices.dims[0] != rows) {
    refuse("scatter has dims ", groups.scatter->indices.dims,
           "; it needs one entry for each of the ", rows, " rows");
  }
  problem.a = repeated(problem.a, experts, rows);
  // Rows without elements need no finding, and engines bind nothing of an operand that has none.
  if (problem.depth() == 0) groups.gather_a.reset();
  problem.groups = groups;

  codegen::Region& epilogue = problem.epilogue;
  epilogue.dims = {experts, result_rows, problem.columns()};
  Value value = add_input(epilogue, sum_type_of(a.spec.type, b.spec.type), kSums, {0, 0, 0});
  if (options.scale) {
    value = value * per_expert(epilogue, argument_of(tensors, *options.scale, "scale"));
  }
  if (options.bias) {
    value = value + per_expert(epilogue, argument_of(tensors, *options.bias, "bias"));
  }
  store(node, tensors, epilogue, value, {result_rows, problem.columns()});
}

void complete(const MatmulNode& node, const WeightGradientOptions& options, TensorTable& tensors,
              MatmulProblem& problem) {
  const Argument a = argument_of(tensors, node.a, "a");
  const Argument b = argument_of(tensors, node.b, "b");
  require_matrix(a, "(rows, M)");
  require_matrix(b, "(rows, N)");
  Groups groups = groups_of(tensors, node.grouping->offsets, options.offsets);
  groups.along_depth = true;
  groups.gather_a = row_indices_of(tensors, options.gather_a, "gather_a", a.spec.dims[0]);
  groups.gather_b = row_indices_of(tensors, options.gather_b, "gather_b", b.spec.dims[0]);
  const std::int64_t rows = rows_taken(problem.a, groups.gather_a);
  if (rows != rows_taken(problem.b, groups.gather_b)) {
    refuse(a.label, " gives ", rows, " rows and ", b.label, " gives ",
           rows_taken(problem.b, groups.gather_b), "; after gathering they must be as many");
  }
  problem.a = repeated(problem.a, groups.count, rows);
  std::swap(problem.a.dims[1], problem.a.dims[2]);
  std::swap(problem.a.strides[1], problem.a.strides[2]);
  problem.b = repeated(problem.b, groups.count, rows);
  problem.groups = groups;

  codegen::Region& epilogue = problem.epilogue;
  epilogue.dims = {groups.count, problem.rows(), problem.columns()};
  const Value sums = add_input(epilogue, sum_type_of(a.spec.type, b.spec.type), kSums, {0, 0, 0});
  store(node, tensors, epilogue, sums, epilogue.dims);
}

}  // namespace

MatmulNode add_grouped_matmul(TensorTable& tensors, Tensor a, Tensor b, Tensor offsets,
                              const GroupedMatmulOptions& options) {
  mark_elements_as_read(tensors, {{"a", a},
                                  {"b", b},
                                  {"offsets", offsets},
                                  {"gather", options.gather},
                                  {"scatter", options.scatter},
                                  {"scale", options.scale},
                                  {"bias", options.bias}});
  return {a, b, {options.type, options.allow_tf32}, add_result(tensors), {{offsets, options}}};
}

MatmulNode add_weight_gradient(TensorTable& tensors, Tensor a, Tensor b, Tensor offsets,
                               const WeightGradientOptions& options) {
  mark_elements_as_read(tensors, {{"a", a},
                                  {"b", b},
                                  {"offsets", offsets},
                                  {"gather_a", options.gather_a},
                                  {"gather_b", options.gather_b}});
  return {a, b, {options.type, options.allow_tf32}, add_result(tensors), {{offsets, options}}};
}

void validate_groups(const MatmulNode& node, TensorTable& tensors, MatmulProblem& problem) {
  std::visit([&](const auto& options) { complete(node, options, tensors, problem); },
             node.grouping->options);
}

}  // namespace treadle::graph
