#include "graph/operands.h"

#include "support/text.h"

namespace treadle::graph {
namespace {

using support::refuse;

Operand operand_of(const Argument& argument) {
  const TensorSpec& spec = argument.spec;
  Operand operand = {argument.id, spec.type, spec.dims, spec.strides};
  for (std::size_t i = 0; i < spec.dims.size(); ++i) {
    if (spec.dims[i] == 1) operand.strides[i] = 0;
  }
  return operand;
}

}  // namespace

Argument argument_of(TensorTable& tensors, Tensor tensor, std::string_view role) {
  TensorSpec& spec = tensors[tensor.id].spec;
  const Label label = {role, spec.name};
  complete_spec(label, spec);
  return {label, tensor.id, spec};
}

Operand dense_operand(const Argument& argument) {
  if (argument.spec.ragged) refuse(argument.label, " is ragged; it must be a dense tensor");
  return operand_of(argument);
}

Operand index_vector(const Argument& argument, std::int64_t count, std::string_view count_name) {
  const TensorSpec& spec = argument.spec;
  if (spec.type != DataType::kInt32 && spec.type != DataType::kInt64) {
    refuse(argument.label, " has type ", name_of(spec.type), "; it must be int32 or int64");
  }
  Operand operand = dense_operand(argument);
  if (!trim_to_rank(operand, 1) || operand.dims[0] != count) {
    refuse(argument.label, " has dims ", spec.dims, "; it needs ", count_name, " entries, as (",
           count, ") or (", count, ", 1, 1, 1)");
  }
  return operand;
}

SequenceOperand sequence_operand(TensorTable& tensors, const Argument& argument,
                                 std::string_view offsets_role) {
  SequenceOperand operand = {operand_of(argument), std::nullopt};
  if (const auto& ragged = argument.spec.ragged) {
    operand.strides[0] = 0;
    operand.strides[2] = argument.spec.strides[2];
    const Argument offsets = argument_of(tensors, ragged->offsets, offsets_role);
    operand.ragged = {.offsets = index_vector(offsets, operand.dims[0] + 1, "batch + 1"),
                      .multiplier = ragged->multiplier,
                      .total_rows = ragged->total_rows};
  }
  return operand;
}

bool trim_to_rank(Operand& operand, std::size_t rank) {
  while (operand.dims.size() > rank && operand.dims.back() == 1) {
    operand.dims.pop_back();
    operand.strides.pop_back();
  }
  return operand.dims.size() == rank;
}

void pad_to_rank(Operand& operand, std::size_t rank) {
  if (operand.dims.size() >= rank) return;
  const std::size_t missing = rank - operand.dims.size();
  operand.dims.insert(operand.dims.begin(), missing, 1);
  operand.strides.insert(operand.strides.begin(), missing, 0);
}

void require_float(const Argument& argument) {
  if (!is_float(argument.spec.type)) {
    refuse(argument.label, " has type ", name_of(argument.spec.type),
           "; it must be float16, bfloat16, float32 or float64");
  }
}

}  // namespace treadle::graph
