// The types that are only stored: nothing computes in them, and regions cannot copy them.
#pragma once

#include "graph/tensors.h"

namespace treadle::graph {

constexpr bool is_storage_type(DataType type) {
  return type == DataType::kFloat4E2M1 || type == DataType::kInt4 || type == DataType::kFloat8E8M0;
}

void refuse_storage_type(const Label& label, DataType type);

/// Refuses a tensor of 4-bit elements that do not pair up along one of its last two axes.
void check_pairs(const Label& label, const TensorSpec& spec);

}  // namespace treadle::graph
