// Checks the tensors of the operations on groups of rows.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string_view>
#include <vector>

#include "graph/matmul_node.h"

namespace treadle::graph {

/// Like `mark_as_read`, for an operation that takes any strides.
void mark_elements_as_read(TensorTable& tensors, std::initializer_list<TensorUse> uses);

/// Refuses all but two dims, each below 2^30. `dims` says what they are.
void require_matrix(const Argument& argument, const char* dims);

/// Refuses a type that was given and is not a float of 16 bits or more.
DataType float_result_type(std::optional<DataType> given, DataType otherwise);

/// Describes a dense result of up to 3 dims, which is row-major unless the caller gave strides.
Operand row_major_result(TensorTable& tensors, Tensor tensor, std::string_view role, DataType type,
                         std::vector<std::int64_t> dims);

/// Of rank 1, with int32 or int64 entries.
Operand index_list(const Argument& argument);

Groups groups_of(TensorTable& tensors, Tensor offsets, GroupOffsets form);

/// Indices into a tensor of so many rows.
std::optional<RowIndices> row_indices_of(TensorTable& tensors, std::optional<Tensor> indices,
                                         std::string_view role, std::int64_t rows);

void add_uses(std::vector<OperandUse>& uses, const Groups& groups);

}  // namespace treadle::graph
