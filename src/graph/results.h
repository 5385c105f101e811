// Infers how the results of an operation are stored.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <span>
#include <string_view>
#include <vector>

#include "graph/operands.h"
#include "graph/tensors.h"

namespace treadle::graph {

/// A result that has no description yet.
Tensor add_result(TensorTable& tensors);

/// The model's dims from the outermost to the innermost. The last stays innermost, as GPU engines
/// need it.
std::vector<int> dimension_order(const TensorSpec& model);

/// Completes and checks a result's description. Without strides it is token-major if it is ragged,
/// and otherwise in `dense_order`.
Argument describe_result(TensorTable& tensors, Tensor tensor, std::string_view role, DataType type,
                         std::vector<std::int64_t> dims, OutputLayout layout,
                         std::span<const int> dense_order);

/// Where a result that nothing reads is put. It is packed if one of `models` shows how, since a
/// ragged batch padded to its longest sequence can be many times larger.
OutputLayout discarded_layout(std::initializer_list<const TensorSpec*> models,
                              std::int64_t row_elements);

/// Refuses a ragged result whose unused rows cannot be found.
void check_fillable(const Argument& result);

}  // namespace treadle::graph
