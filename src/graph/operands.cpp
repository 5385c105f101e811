#include "graph/operands.h"

#include <algorithm>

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

void mark_as_read(TensorTable& tensors, std::span<const TensorUse> uses) {
  for (const auto& [role, tensor] : uses) {
    if (tensor) tensors.check_handle(*tensor, role);
  }
  for (const auto& [role, tensor] : uses) {
    if (tensor) tensors[tensor->id].is_read = tensors[tensor->id].is_read_by_rows = true;
  }
}

void add_use(std::vector<OperandUse>& uses, const SequenceOperand& operand, std::string_view role,
             std::string_view offsets_role) {
  uses.push_back({role, &operand});
  if (operand.ragged) uses.push_back({offsets_role, &operand.ragged->offsets});
}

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

Operand index_operand(const Argument& argument) {
  const DataType type = argument.spec.type;
  if (type != DataType::kInt32 && type != DataType::kInt64) {
    refuse(argument.label, " has type ", name_of(type), "; it must be int32 or int64");
  }
  return dense_operand(argument);
}

Operand index_vector(const Argument& argument, std::int64_t count, std::string_view count_name) {
  const TensorSpec& spec = argument.spec;
  Operand operand = index_operand(argument);
  if (!trim_to_rank(operand, 1) || operand.dims[0] != count) {
    refuse(argument.label, " has dims ", spec.dims, "; it needs ", count_name, " entries, as (",
           count, ") or (", count, ", 1, 1, 1)");
  }
  return operand;
}

Operand index_scalar(const Argument& argument) {
  const Operand operand = index_operand(argument);
  if (std::ranges::any_of(operand.dims, [](std::int64_t dim) { return dim != 1; })) {
    refuse(argument.label, " has dims ", operand.dims, "; it needs one element, as () or (1)");
  }
  return {operand.id, operand.type, {1}, {0}};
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

bool broadcasts_to(const Operand& operand, const std::vector<std::int64_t>& dims) {
  return std::ranges::equal(
      operand.dims, dims, [](std::int64_t dim, std::int64_t to) { return dim == 1 || dim == to; });
}

bool is_float8(DataType type) {
  return type == DataType::kFloat8E4M3 || type == DataType::kFloat8E5M2;
}

void require_float(const Argument& argument) {
  if (!is_float(argument.spec.type)) {
    refuse(argument.label, " has type ", name_of(argument.spec.type),
           "; it must be float16, bfloat16, float32 or float64");
  }
}

}  // namespace treadle::graph
