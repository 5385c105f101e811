// What the host passes to the portable matmul kernel at each launch.
#pragma once

#include "matmul/group_table.h"
#include "matmul_sm80/config.h"
#include "pointwise/parameters.h"

namespace treadle::matmul_sm80 {

using tile::i32;
using tile::i64;
using tile::u32;
using tile::u8;

inline constexpr int kMostBatchDims = pointwise::kMostLoops - 2;

/// One side. A row is a contiguous run of its memory. Strides and offsets count bytes.
struct Matrix {
  const u8* address;
  i64 row_stride;
  /// From the first view to the second.
  i64 view_stride;
  /// From the innermost.
  i64 batch_strides[kMostBatchDims];
  i32 lines;
  /// Of groups, the most that there can be.
  u32 tiles;
  matmul::RowIndices gather;
};

struct Parameters {
  Matrix left, right;
  i32 depth, part_depth;
  /// The left side's tiles that are taken together, so that blocks in flight share theirs in L2.
  u32 band_tiles;
  u32 batch[kMostBatchDims];
  matmul::GroupTable* groups;
  matmul::RowIndices scatter;
};

/// The operands come last, so the host's longest list serves a kernel that has fewer.
template <int kOperands>
struct Launch : Parameters {
  pointwise::Operand operands[kOperands];
};

}  // namespace treadle::matmul_sm80
