// Turns the tensors that a caller gives an operation into the operands that engines see.
#pragma once

#include <cstdint>
#include <string_view>

#include "graph/attention.h"
#include "graph/tensors.h"

namespace treadle::graph {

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

/// `count` integers, as (count) or padded with ones, such as (count, 1, 1, 1).
Operand index_vector(const Argument& argument, std::int64_t count, std::string_view count_name);

/// A tensor of dims (batch, head, row, ...). Its offsets, if any, are called `offsets_role`.
SequenceOperand sequence_operand(TensorTable& tensors, const Argument& argument,
                                 std::string_view offsets_role);

/// Drops trailing dims of 1 until the rank is `rank`. False if there are not enough of them.
bool trim_to_rank(Operand& operand, std::size_t rank);

/// Adds leading dims of 1 until the rank is at least `rank`.
void pad_to_rank(Operand& operand, std::size_t rank);

void require_float(const Argument& argument);

}  // namespace treadle::graph
