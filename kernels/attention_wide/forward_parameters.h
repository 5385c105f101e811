// What the host passes to the forward kernel for wide heads at each launch.
#pragma once

#include "attention/decode_parameters.h"
#include "attention/tile_order.h"
#include "attention_wide/forward_config.h"

namespace treadle::attention {

struct SelectionParameters {
  /// An index outside these is skipped.
  i32 rows;
  i32 indexer_topk;
  /// At the offsets of LSE.
  float* indexer_lse;
  const float* scales;
  const void* wide_columns;
  i64 scale_row_stride, scale_stride, wide_row_stride;
};

struct WideParameters {
  /// In the latent form `q` is Qv, `q_tail` is Q, and `k` is the tail.
  tile::TensorMap q_map, q_tail_map, k_map, v_map;
  TensorRows q, q_tail, k, v, output, lse;
  RowLayout qv_layout;
  void* output_data;
  float* lse_data;
  TermArrays terms;
  ScoreParameters score;
  /// The band is also that of the pieces.
  TileOrder<Sequence> order;

  /// Row r of a tile is head r % group of token r / group. Rows past `tokens` are unused.
  tile::Divisor group;
  i32 tokens;
  tile::Divisor heads_per_k, heads_per_v;
  /// Blocks that share K and V: 1 or 2.
  i32 cluster;
  /// No other block reads the same keys, so L2 need not keep them.
  bool reads_once;
  /// A tile's first key is rounded down to a multiple of this.
  tile::Divisor key_step;

  CacheRows k_cache, v_cache;
  const void *k_data, *v_data;

  SelectionParameters selection;
  DecodeParameters pieces;
};

}  // namespace treadle::attention
