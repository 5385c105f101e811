// Reads the index tensors of operations on groups of rows.
#pragma once

#include <algorithm>
#include <cstdint>

#include "engines/engine.h"
#include "graph/matmul_node.h"

namespace treadle::engines::cpu {

/// `offset` is in elements, into a tensor of int32 or int64.
inline std::int64_t integer_at(const Execution& execution, const graph::Operand& operand,
                               std::int64_t offset) {
  const void* address = execution.addresses[operand.id];
  return operand.type == DataType::kInt64 ? static_cast<const std::int64_t*>(address)[offset]
                                          : static_cast<const std::int32_t*>(address)[offset];
}

/// The row that `row` stands for, or -1 if its index is out of range.
inline std::int64_t indexed_row(const Execution& execution,
                                const std::optional<graph::RowIndices>& list, std::int64_t row) {
  if (!list) return row;
  const std::int64_t index = integer_at(execution, list->indices, row * list->indices.strides[0]);
  return index >= 0 && index < list->rows ? index : -1;
}

/// Writes `groups.count + 1` bounds, which never decrease and lie from 0 to `rows`.
inline void read_bounds(const Execution& execution, const graph::Groups& groups, std::int64_t rows,
                        std::int64_t* bounds) {
  const graph::Operand& offsets = groups.offsets;
  for (std::int64_t i = 0; i <= groups.count; ++i) {
    const std::int64_t given =
        i < offsets.dims[0] ? integer_at(execution, offsets, i * offsets.strides[0]) : rows;
    bounds[i] = std::clamp(given, i == 0 ? 0 : bounds[i - 1], rows);
  }
}

}  // namespace treadle::engines::cpu
