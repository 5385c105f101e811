// Turns the tensors that a caller gives an operation into the operands that engines see.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "graph/attention.h"
#include "graph/tensors.h"

namespace treadle::graph {

/// Kernels hold a sum of two dims in 32 bits.
inline constexpr std::int64_t kDimLimit = std::int64_t{1} << 30;

/// A tensor that a caller gave an operation, or left out.
struct TensorUse {
  std::string_view role;
  std::optional<Tensor> tensor;
};

/// Marks the tensors as read, unless one is not of this table.
void mark_as_read(TensorTable& tensors, std::span<const TensorUse> uses);

/// A tensor that an engine reads or writes.
struct OperandUse {
  std::string_view role;
  const Operand* operand;
};

/// Adds the operand, and its offsets if it is ragged.
void add_use(std::vector<OperandUse>& uses, const SequenceOperand& operand, std::string_view role,
             std::string_view offsets_role);

/// A tensor, with a complete description, in its part in one operation.
struct Argument {
  Label label;
  int id;
  const TensorSpec& spec;
};

/// Checks the tensor's description on its own, and completes it.
Argument argument_of(TensorTable& tensors, Tensor tensor, std::string_view role);

/// Refuses a ragged tensor.
Operand dense_operand(const Argument& argument);

/// Refuses all but a dense tensor of int32 or int64.
Operand index_operand(const Argument& argument);

/// `count` integers, as (count) or padded with ones, such as (count, 1, 1, 1).
Operand index_vector(const Argument& argument, std::int64_t count, std::string_view count_name);

/// One integer, of any rank. The operand has rank 1.
Operand index_scalar(const Argument& argument);

/// A tensor of dims (batch, head, row, ...). Its offsets, if any, are called `offsets_role`.
SequenceOperand sequence_operand(TensorTable& tensors, const Argument& argument,
                                 std::string_view offsets_role);

/// Drops trailing dims of 1 until the rank is `rank`. False if there are not enough of them.
bool trim_to_rank(Operand& operand, std::size_t rank);

/// Adds leading dims of 1 until the rank is at least `rank`.
void pad_to_rank(Operand& operand, std::size_t rank);

/// Whether the operand has as many dims, and each is the same or 1.
bool broadcasts_to(const Operand& operand, const std::vector<std::int64_t>& dims);

bool is_float8(DataType type);

void require_float(const Argument& argument);

}  // namespace treadle::graph
