// What the host passes to the Hopper matmul kernel at each launch.
#pragma once

#include "matmul/config.h"
#include "matmul/group_table.h"
#include "matmul/windows.h"
#include "pointwise/parameters.h"
#include "quantization/parameters.h"
#include "tile/tensor_map.h"

namespace treadle::matmul {

inline constexpr int kMostBatchDims = pointwise::kMostLoops - 2;

/// A matrix that TMA reaches through a map of tile/row_window.h. All counts are of elements.
struct Matrix {
  i64 row_stride;
  i64 view_offsets[2];
  /// From the innermost.
  i64 batch_strides[kMostBatchDims];
};

/// An operand's float32 multipliers, one for each block of lines and of stages.
struct Scales {
  const float* data;
  i32 line_stride, depth_stride;
  tile::Divisor block_lines, block_depth;
  /// Line i of view v has the scale of line `first_lines[v] + i * line_step`.
  i32 first_lines[2], line_step;
  i64 batch_strides[kMostBatchDims];
};

struct Source {
  /// The second is for a plain product's edge: see loader.cuh.
  tile::TensorMap maps[2];
  /// Of that map's box, or across the depth those rows that may run on.
  i32 edge_rows;
  /// No other tile reads the same part, so L2 need not keep it.
  bool reads_once;
  Matrix matrix;
  /// Of a gathered operand.
  const void* data;
  u32 row_bytes;
  RowIndices rows;
  Scales scales;
};

struct QuantizedResult {
  quantization::Matrices values, scales;
  /// May be null.
  const float* global_scale;
  i64 global_strides[kMostBatchDims];
  float amax_floor;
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
  Source left, right;
  tile::TensorMap output_maps[kMostStaged];
  Matrix outputs[kMostStaged];
  void* output_data[kMostStaged];
  i32 rows, columns, depth;
  i32 part_depth;
  /// Of a cluster that joins them.
  tile::Divisor parts;
  /// Groups of rows have as many rows of tiles as their table has runs. To their order, each
  /// run is a matrix, and a band is of runs.
  TileOrder order;
  GroupTable* groups;
  RowIndices scatter;
  QuantizedResult quantized;
};

struct ConvParameters : Parameters {
  WindowWalk walk;
};

/// Only for a kernel that has windows.
inline const WindowWalk& walk_of(const Parameters& p) {
  return static_cast<const ConvParameters&>(p).walk;
}

/// The epilogue's operands come last, so the host's longest list serves a kernel that has fewer.
template <int kOperands, class Base = Parameters>
struct Launch : Base {
  pointwise::Operand operands[kOperands];
};

}  // namespace treadle::matmul
