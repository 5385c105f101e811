// What the operations that treat each row on its own share.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "graph/operands.h"
#include "graph/tensors.h"

namespace treadle::graph {

/// Refuses all but (batch, heads, length, size) with a head and a column at least.
void require_rows(const Argument& argument);

/// Describes a result with the batch, heads and length of `model`. If that is ragged, the result is
/// by default packed by the same offsets.
Argument describe_rows_like(TensorTable& tensors, Tensor result, std::string_view role,
                            DataType type, std::vector<std::int64_t> dims, const TensorSpec& model);

void require_packed_alike(const Argument& argument, const Argument& model);

}  // namespace treadle::graph
