// What the host passes to the Hopper matmul kernel at each launch.
#pragma once

#include "matmul/config.h"
#include "pointwise/parameters.h"
#include "tile/tensor_map.h"

namespace treadle::matmul {

using tile::i32;
using tile::i64;
using tile::u32;

inline constexpr int kMostBatchDims = pointwise::kMostLoops - 2;

/// A matrix that TMA reaches through a map of tile/row_window.h. All counts are of elements.
struct Matrix {
  i64 row_stride;
  i64 view_offsets[2];
  /// From the innermost.
  i64 batch_strides[kMostBatchDims];
};

/// The tiles of a cluster count as one. They are taken in bands of rows, column by column, so that
/// those in flight share their operands in L2.
struct TileOrder {
  i32 count;
  tile::Divisor per_matrix, per_band, band_rows, last_band_rows;
  i32 last_band;
  tile::Divisor batch[kMostBatchDims];
};

struct Parameters {
  tile::TensorMap left_map, right_map, output_map;
  Matrix left, right, output;
  i32 rows, columns, depth;
  i32 part_depth;
  TileOrder order;
};

/// The epilogue's operands come last, so the host's longest list serves a kernel that has fewer.
template <int kOperands>
struct Launch : Parameters {
  pointwise::Operand operands[kOperands];
};

}  // namespace treadle::matmul
