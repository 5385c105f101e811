// What the host passes to the sm90 forward kernels at each launch.
#pragma once

#include "attention/cache_rows.h"
#include "attention/decode_parameters.h"
#include "attention/dense_copy.h"
#include "attention/forward_config.h"
#include "attention/score_parameters.h"
#include "attention/sequence.h"
#include "attention/tensor_rows.h"
#include "attention/tile_order.h"
#include "tile/tensor_map.h"

namespace treadle::attention {

/// The slots of cut tiles, in the spare workspace. Each has the rows of a cluster's tile.
struct PartRows {
  /// Rows of O that lack their normaliser, and each row's peak and sum.
  float *outputs, *terms;
};

/// A cache's strides, in steps so large that 32 bits reach every row of a head.
struct RowSteps {
  u32 page, row;
  u32 bytes;
};

struct ForwardParameters {
  tile::TensorMap q_map, k_map, v_map, output_map;
  TensorRows q, k, v, output, lse;
  void* output_data;
  float* lse_data;
  ScoreParameters score;
  TileOrder<Sequence> order;

  /// Row r of a tile is token r >> pack_shift of one of 1 << pack_shift consecutive heads.
  i32 pack_shift;
  /// Query heads to each head of K and of V.
  u32 heads_per_k, heads_per_v;
  /// Blocks that share a tile's K and V: 1 or 2.
  i32 cluster;

  /// For the loaders of pages and of rows.
  CacheRows k_cache, v_cache;
  const void *k_data, *v_data;
  /// A tile's first key is rounded down to a multiple of this, so that no box spans two pages.
  tile::Divisor key_step;

  TermArrays terms;
  Float8Parameters float8;
  /// V is the copy of attention_fp8/prepare.cuh.
  bool values_transposed;
  PlannedMask mask;
  PartRows parts;

  /// For the loader of rows. The maps of K and V are then those of the copy.
  RowSteps k_steps, v_steps;
  DenseCopy copy;
};

struct ForwardMergeParameters {
  /// Only what a ResultRow reads.
  DecodeParameters rows;
  TileOrder<Sequence> order;
  PartRows parts;
  i32 pack_shift;
  tile::Divisor blocks_per_tile;
};

struct ForwardTableParameters {
  BatchLayout layout;
  TileOrder<Sequence> order;
  /// Sequences with fewer queries are left to the decode kernel.
  i32 least_tokens;
};

}  // namespace treadle::attention
