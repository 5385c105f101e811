// Checks the tensors that say which rows an operation takes together.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "graph/matmul_node.h"

namespace treadle::graph {

/// Of rank 1, with int32 or int64 entries.
Operand index_list(const Argument& argument);

Groups groups_of(TensorTable& tensors, Tensor offsets, GroupOffsets form);

/// Indices into a tensor of so many rows.
std::optional<RowIndices> row_indices_of(TensorTable& tensors, std::optional<Tensor> indices,
                                         std::string_view role, std::int64_t rows);

void add_uses(std::vector<OperandUse>& uses, const Groups& groups);

}  // namespace treadle::graph
