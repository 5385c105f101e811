// What the sm80 kernels of sparse attention have compiled in, and what they take at launch.
#pragma once

#include "attention_sparse/backward_parameters.h"

namespace treadle::attention::sparse_backward {

inline constexpr int kPlainThreads = 256;
/// Three panels of 128 rows.
inline constexpr int kPlainStageBytes = 3 * tile::tile_bytes(kTileRows, kStep);

/// For both the terms and dQ. The workspace is laid out as for Hopper.
struct PlainParameters {
  Selection selection;
  Rows q, output_gradient, q_gradient;
  tile::u16 *score_gradients, *terms;
  const QueryStatistics* statistics;
  Marks marks;
  i32 heads;
  float scale;
};

}  // namespace treadle::attention::sparse_backward

namespace treadle::attention::sparse_forward {

struct Config {
  Scalar element;
  int qk_size, v_size;
  /// With FP8 rows: the columns ahead of the tail, and those that share a scale. Otherwise 0.
  int float8_columns, scale_columns;
  /// Warps with 16 heads each, and warps that share the same heads' columns of O.
  int head_warps, column_warps;
  /// Slots in a step: 16 or 32.
  int block;
  int stages;

  [[nodiscard]] constexpr int threads() const { return 32 * head_warps * column_warps; }
  [[nodiscard]] constexpr int shared_bytes() const {
    return tile::tile_bytes(16 * head_warps + stages * block, qk_size);
  }
};

struct Parameters {
  /// Its rows' stride is in bytes if they are FP8.
  sparse_backward::Selection selection;
  sparse_backward::Rows q, output, tail;
  const float* scales;
  i64 scale_strides[2];
  HeadValues sinks;
  /// Any may be null.
  float *lse, *row_max, *indexer_lse;
  i64 statistic_strides[2];
  i32 heads, indexer_slots;
  float to_log2;
};

}  // namespace treadle::attention::sparse_forward
