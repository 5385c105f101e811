// Which operands a matmul's kernel can read in chunks of 16 bytes, and copies of the others.
#pragma once

#include <optional>
#include <vector>

#include "engines/matmul/stages.h"

namespace treadle::engines {

inline bool is_half(DataType type) {
  return type == DataType::kFloat16 || type == DataType::kBFloat16;
}

/// The 16-bit type that holds both operands, if there is one and the sums are float32.
std::optional<DataType> half_type(const graph::MatmulProblem& problem);

/// Whether the views at `offsets` are made of contiguous lines that start on 16 bytes.
bool has_lines_along(const graph::Operand& operand, const std::vector<std::int64_t>& offsets,
                     std::size_t axis);

inline bool is_row_major(const graph::Operand& operand, const std::vector<std::int64_t>& offsets) {
  return has_lines_along(operand, offsets, operand.dims.size() - 1);
}

/// Whether it ends within 16 bytes of its base, all of which a load may touch.
bool is_too_small(const graph::Operand& operand);

/// Gives the operand this type, and lines along `axis`, which is one of its last two. Unset, either
/// will do. If that takes a temporary, the region that fills it is added to `copies`.
void copy_if_needed(graph::Operand& operand, std::vector<std::int64_t>& offsets, DataType type,
                    std::optional<std::size_t> axis, MatmulStages& stages,
                    std::vector<codegen::Region>& copies);

}  // namespace treadle::engines
