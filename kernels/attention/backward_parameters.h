// What the host passes to the sm90 backward kernels. backward_config.h has the names.
#pragma once

#include "attention/backward_config.h"
#include "attention/backward_sequence.h"
#include "attention/score_parameters.h"
#include "attention/tensor_rows.h"
#include "attention/tile_order.h"
#include "tile/tensor_map.h"

namespace treadle::attention {

/// One sequence as a pass sees it.
struct PassSequence {
  i64 held_qk_start, held_v_start, streamed_qk_start, streamed_v_start, first_start, second_start;
  /// By queries only.
  i64 output_start, lse_start, lse_gradient_start;
  /// Its first query and first key among the workspace's rows.
  i64 query_row, key_row;
  i32 batch;
  i32 rows, columns;
  /// Rows of each gradient to write. Those from `rows` on get 0.
  i32 first_rows, second_rows;
};

inline TileExtent extent_of(const PassSequence& s) {
  return {tile::greater(s.first_rows, s.second_rows), s.rows, s.columns};
}

/// Those that the tile from `first_token` sees.
inline ColumnRange visible_columns(const TileOrder<PassSequence>& order, const PassSequence& s,
                                   i32 first_token) {
  return Visibility::of(order.band, s.rows, s.columns)
      .any(order.band, first_token, order.shape.tokens);
}

inline PassSequence dense_entry(PassSequence s, i32 batch) {
  s.held_qk_start *= batch;
  s.held_v_start *= batch;
  s.streamed_qk_start *= batch;
  s.streamed_v_start *= batch;
  s.first_start *= batch;
  s.second_start *= batch;
  s.output_start *= batch;
  s.lse_start *= batch;
  s.lse_gradient_start *= batch;
  s.query_row *= batch;
  s.key_row *= batch;
  s.batch = batch;
  return s;
}

inline void shorten(PassSequence& s, const IndexArray (&lengths)[2]) {
  s.rows = length_within(lengths[0], s.batch, s.rows);
  s.columns = length_within(lengths[1], s.batch, s.columns);
}

/// The workspace has a row for each row of dQ, and of dK. Where these are packed, so is it.
struct WorkspaceRows {
  bool packed_queries, packed_keys;
};

inline PassSequence describe_pass(const BackwardLayout& layout, WorkspaceRows workspace, i32 index,
                                  bool by_keys) {
  const BackwardSequence whole = describe_backward_sequence(layout, index);
  const Sequence& s = whole.forward;
  const i32 queries = tile::lesser(s.q_length, whole.q_gradient.rows);
  const i32 keys = tile::lesser(s.kv_length, whole.k_gradient.rows);
  const i64 query_row = workspace.packed_queries
                            ? whole.q_gradient.start / layout.q_gradient.row_stride
                            : i64{s.batch} * layout.forward.q_extent;
  const i64 key_row = workspace.packed_keys ? whole.k_gradient.start / layout.k_gradient.row_stride
                                            : i64{s.batch} * layout.forward.kv_extent;
  if (by_keys) {
    return {s.k_start,
            s.v_start,
            s.q_start,
            whole.output_gradient_start,
            whole.k_gradient.start,
            whole.v_gradient.start,
            0,
            0,
            0,
            query_row,
            key_row,
            s.batch,
            keys,
            queries,
            whole.k_gradient.rows,
            whole.v_gradient.rows};
  }
  return {s.q_start,
          whole.output_gradient_start,
          s.k_start,
          s.v_start,
          whole.q_gradient.start,
          0,
          s.output_start,
          s.lse_start,
          whole.lse_gradient_start,
          query_row,
          key_row,
          s.batch,
          queries,
          keys,
          whole.q_gradient.rows,
          0};
}

struct BackwardTableParameters {
  BackwardLayout layout;
  WorkspaceRows workspace;
  /// By queries and by keys, a block each.
  TileOrder<PassSequence> orders[2];
};

struct alignas(8) QueryStatistics {
  /// LSE, in base 2 unless there is an additive bias; +inf where the row has no weights.
  float lse;
  /// The sum of dO * O, less the gradient of LSE.
  float delta;
};

/// In the workspace, by head and then by query.
struct Statistics {
  QueryStatistics* queries;
  DropoutRow* dropout;
  i64 rows;
};

struct Gradient {
  void* data;
  TensorRows rows;
  /// Query heads to each of its heads.
  u32 heads_per_head;
  /// If not null, each unit writes its own part here, as (unit, `key_rows`, columns), to be summed.
  /// Where tiles are cut, these are their slots instead.
  float* parts;
};

/// dQ in fp32, by head and then by query. Rows are whole panels of 32 columns. Within a panel sm90
/// puts column 8c + 4h + i at 16h + 4c + i, which spares the accumulators' stores a bank conflict.
struct QuerySums {
  static constexpr int kPanelColumns = 32;

  /// Null if a pass by queries computes dQ.
  float* data;
  i32 columns;
};

/// dBias is summed in the workspace, row-major in the bias's own shape. A deterministic sum is in
/// fixed point, whose scale is found by an earlier run of the same pass. Where each sum has one
/// term, `kDirect` writes it to the gradient itself, which has the bias's type.
struct BiasSums {
  enum class Mode : int { kFloat, kFindLargest, kFixedPoint, kDirect };

  void* data;
  /// The bits of the largest magnitude among the terms.
  u32* largest;
  i64 batch_stride, head_stride, row_stride, column_stride;
  Mode mode;
  /// Log2 of the most terms in a sum, rounded up.
  i32 term_bits;
  /// The sums are not in fixed point, keys are neighbours, and each query's start on 16 bytes.
  bool is_lined_up = false;

  /// Log2 of the fixed point's unit.
  [[nodiscard]] i32 unit_exponent() const {
    return tile::greater(static_cast<i32>(*largest >> 23) - 126 + term_bits - 62, -126);
  }
};

struct BackwardParameters {
  tile::TensorMap held_qk_map, held_v_map, streamed_qk_map, streamed_v_map, query_sums_map;
  TensorRows held_qk, held_v, streamed_qk, streamed_v;
  Gradient first, second;
  i64 key_rows;
  /// The attention's scale, by which dQ and dK are multiplied.
  float scale;
  ScoreParameters score;
  RoundingParameters rounding;
  Statistics statistics;
  BiasSums bias_sums;
  TileOrder<PassSequence> order;

  /// Query heads in a unit. By queries they share a tile's rows, as in the forward pass; by keys
  /// they are streamed in turn.
  i32 unit_heads, pack_shift;
  u32 heads_per_k, heads_per_v;
  PlannedMask mask;
  /// By keys, it starts beside the statistics; by queries, beside the pass by keys.
  bool is_beside;
};

inline constexpr int kRowThreads = kCutThreads;
inline constexpr int kRowBlocksPerSm = kCutBlocksPerSm;

/// The tiles of a memory-bound kernel. Where they are few, `slices` blocks share each, so that a
/// thread waits for memory only once.
struct RowTiles : TileOrder<PassSequence> {
  tile::Divisor slices;
};

struct StatisticsParameters {
  const void* output;
  const void* output_gradient;
  const float* lse;
  const float* lse_gradient;
  TensorRows output_rows, output_gradient_rows, lse_rows, lse_gradient_rows;
  Scalar element;
  i32 v_size, pack_shift, heads;
  float lse_scale;
  DropoutParameters dropout;
  Statistics statistics;
  QuerySums query_sums;
  RowTiles order;
};

struct ClearingParameters {
  float* sums;
  /// A multiple of 4.
  i64 count;
};

// The kernels that follow the passes need nothing of each other, so all but the first are beside
// it.

struct QuerySumsParameters {
  QuerySums sums;
  i64 query_rows;
  Gradient gradient;
  Scalar element;
  i32 qk_size, pack_shift;
  float scale;
  RowTiles order;
  bool is_beside = false;
};

struct PartsParameters {
  Gradient gradients[2];
  i32 sizes[2];
  i64 key_rows;
  Scalar element;
  i32 unit_heads;
  /// Its slices are even: half take each gradient.
  RowTiles order;
  bool is_beside = false;
};

struct CutSumsParameters {
  Gradient gradients[2];
  i32 sizes[2];
  Scalar element;
  bool by_keys;
  i32 unit_heads, pack_shift;
  TileOrder<PassSequence> order;
  tile::Divisor blocks_per_tile;
  bool is_beside = false;
};

struct SinkParameters {
  BackwardLayout layout;
  WorkspaceRows workspace;
  Statistics statistics;
  float lse_scale;
  HeadValues sinks;
  void* gradient;
  i64 gradient_stride;
  bool is_beside = false;
};

struct BiasParameters {
  BiasSums sums;
  /// Null to clear the sums. Without sums, it is cleared itself.
  void* gradient;
  Scalar type;
  i64 dims[4], strides[4];
  /// Like the sums, which spares a division for each dim.
  bool is_row_major;
  /// So many runs of four from the start are each moved whole.
  i64 fours;
};

}  // namespace treadle::attention
