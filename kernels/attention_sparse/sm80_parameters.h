// What the sm80 kernels of sparse attention have compiled in, and what they take at launch.
#pragma once

#include "attention/decode_config.h"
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

/// Slots in a step.
inline constexpr int kBlock = 32;
inline constexpr int kMergeThreads = 128;

struct Config {
  Scalar element;
  int qk_size, v_size;
  /// With FP8 rows: the columns ahead of the tail, and those that share a scale. Otherwise 0.
  int float8_columns, scale_columns;
  /// Warps with 16 heads each, and warps that share the same heads' columns of Q and O: 1, 2 or 4.
  int head_warps, column_warps;

  [[nodiscard]] constexpr int threads() const { return 32 * head_warps * column_warps; }
  /// Two stages of rows, through which Q passes first.
  [[nodiscard]] constexpr int row_bytes() const { return 2 * tile::tile_bytes(kBlock, qk_size); }
  /// Those, and each warp's part of the scores.
  [[nodiscard]] constexpr int shared_bytes() const { return row_bytes() + threads() * kBlock * 2; }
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
  /// Blocks that share out a query's slots. If more than one, they leave partial rows, by part,
  /// token and head, and there are no `indexer_slots`.
  i32 parts;
  float* partials;
  PartialForm form;
  i32 heads, indexer_slots;
  float to_log2;

  [[nodiscard]] i64 statistic_at(i64 token, i32 head) const {
    return token * statistic_strides[0] + head * statistic_strides[1];
  }
};

}  // namespace treadle::attention::sparse_forward
