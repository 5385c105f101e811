#include "graph/groups.h"

#include <array>

#include "graph/results.h"
#include "support/text.h"

namespace treadle::graph {

using support::refuse;

void mark_elements_as_read(TensorTable& tensors, std::initializer_list<TensorUse> uses) {
  for (const auto& [role, tensor] : uses) {
    if (tensor) tensors.check_handle(*tensor, role);
  }
  for (const auto& [role, tensor] : uses) {
    if (tensor) tensors[tensor->id].is_read = true;
  }
}

void require_matrix(const Argument& argument, const char* dims) {
  const std::vector<std::int64_t>& given = argument.spec.dims;
  if (given.size() != 2 || given[0] >= kDimLimit || given[1] >= kDimLimit) {
    refuse(argument.label, " has dims ", given, "; it must be ", dims, ", each below 2^30");
  }
}

DataType float_result_type(std::optional<DataType> given, DataType otherwise) {
  if (given && !is_float(*given)) {
    refuse("type is ", name_of(*given), "; it must be float16, bfloat16, float32 or float64");
  }
  return given.value_or(otherwise);
}

Operand row_major_result(TensorTable& tensors, Tensor tensor, std::string_view role, DataType type,
                         std::vector<std::int64_t> dims) {
  static constexpr std::array kOrder = {0, 1, 2};
  const std::span order = std::span(kOrder).first(dims.size());
  return dense_operand(describe_result(tensors, tensor, role, type, std::move(dims),
                                       tensors[tensor.id].layout, order));
}

Operand index_list(const Argument& argument) {
  Operand operand = index_operand(argument);
  if (operand.dims.size() != 1 || operand.dims[0] >= kDimLimit) {
    refuse(argument.label, " has dims ", operand.dims, "; it needs one dim, of less than 2^30");
  }
  return operand;
}

Groups groups_of(TensorTable& tensors, Tensor offsets, GroupOffsets form) {
  const Argument argument = argument_of(tensors, offsets, "offsets");
  Groups groups = {.offsets = index_list(argument)};
  groups.count = groups.offsets.dims[0] - (form == GroupOffsets::kStarts ? 0 : 1);
  if (groups.count < 0) refuse(argument.label, " is empty; G groups have G + 1 bounds");
  return groups;
}

std::optional<RowIndices> row_indices_of(TensorTable& tensors, std::optional<Tensor> indices,
                                         std::string_view role, std::int64_t rows) {
  if (!indices) return std::nullopt;
  return RowIndices{index_list(argument_of(tensors, *indices, role)), rows};
}

void add_uses(std::vector<OperandUse>& uses, const Groups& groups) {
  uses.push_back({"offsets", &groups.offsets});
  if (groups.gather_a) uses.push_back({"gather", &groups.gather_a->indices});
  if (groups.gather_b) uses.push_back({"gather_b", &groups.gather_b->indices});
  if (groups.scatter) uses.push_back({"scatter", &groups.scatter->indices});
}

}  // namespace treadle::graph
