// What the host passes to the narrow matmul kernel at each launch.
#pragma once

#include "matmul/group_table.h"
#include "matmul_narrow/config.h"
#include "pointwise/parameters.h"
#include "tile/tensor_map.h"

namespace treadle::narrow {

using tile::i32;
using tile::i64;
using tile::u32;
using tile::u8;

inline constexpr int kMostBatchDims = pointwise::kMostLoops - 2;

/// From the innermost.
struct BatchStrides {
  i64 values[kMostBatchDims];
};

/// Strides are in bytes.
struct Activations {
  const u8* address;
  i32 row_stride;
  /// Of TMA's box, which has no more than A does: it is slow to fill the others with zeros.
  i32 box_rows;
  BatchStrides batch;
};

/// Reached through a map of tile/row_window.h, so all counts are of 16-bit units.
struct WeightLines {
  i64 line_stride;
  i64 view_offsets[2];
  BatchStrides batch;
};

/// Strides are in bytes. For swizzled scales, `line_stride` leads to the next 128 lines.
struct ScaleLines {
  const u8* address;
  i32 line_stride, depth_stride;
  i32 first_lines[2], line_step;
  tile::Divisor block_lines, block_depth;
  /// In a line.
  i32 count;
  BatchStrides batch;
};

struct Parameters {
  tile::TensorMap weight_map, row_map;
  i32 rows, columns, depth;
  i32 part_depth;
  /// Of a cluster that joins them.
  tile::Divisor parts;
  /// Items run through the rows first, so that those in flight share their weights in L2.
  i32 items;
  tile::Divisor row_items, column_items, batch[kMostBatchDims];
  WeightLines b;
  Activations a;
  ScaleLines scales;
  /// With groups, each of the table's runs takes the place of a batch and a row of items.
  matmul::GroupTable* table;
  matmul::RowIndices gather, scatter;
};

/// The epilogue's operands come last, so the host's longest list serves a kernel that has fewer.
template <int kOperands>
struct Launch : Parameters {
  pointwise::Operand operands[kOperands];
};

}  // namespace treadle::narrow
