// What the host passes to the decode kernels at each launch.
#pragma once

#include "attention/band.h"
#include "attention/cache_rows.h"
#include "attention/decode_config.h"
#include "attention/score_parameters.h"
#include "attention/sequence.h"
#include "attention/tensor_rows.h"
#include "tile/tensor_map.h"

namespace treadle::attention {

using tile::u32;

/// Each worker takes `run` tiles in their order, which needs no search and no merge.
struct WholeTiles {
  bool always;
  i32 run;
  /// A lane's, in one sequence.
  tile::Divisor slices;
  /// A tile's granules count `weight` times against the line's length in sixteenths.
  i64 weight, allowance;

  /// Whether the busiest worker would end no later than with equal shares and their merge.
  [[nodiscard]] constexpr bool suit(u32 line, u32 longest) const {
    return longest * weight <= i64{16} * line + allowance;
  }
};

/// How the keys are shared out; see decode_pieces.cuh. Costs are counted in granules of keys.
struct DecodeShares {
  /// Sequences with more queries are left to another kernel.
  i32 most_tokens;
  /// Query heads in a unit: those that read the same K and the same V.
  tile::Divisor group;
  /// A worker's blocks, and the units of a sequence that each of them runs.
  tile::Divisor lanes, lane_units;
  tile::Divisor batch;
  /// The line is cut into `cuts` equal lengths, and a share is `run` of them. A slice's cost is a
  /// multiple of `cost_step`.
  tile::Divisor cuts, cost_step;
  i32 run;
  i32 granule_shift;
  /// What a piece costs besides its keys, and the least work worth a block.
  i32 overhead, least_share;
  WholeTiles whole;
  /// With fixed parts: the tiles that a unit has room for.
  i32 most_tiles;
  /// Log2 of the rows in a tile.
  i32 tile_shift;
  /// Rounds a first key down, so that no box spans two pages and a bias can be read in pairs.
  i32 first_key_mask;
};

/// A fixed part's keys are a multiple of the first, and at least the second.
inline constexpr int kFixedPartStep = 128;
inline constexpr int kLeastFixedPart = 512;
inline constexpr int kMostFixedParts = 8;

struct DecodeParameters {
  tile::TensorMap k_map, v_map;
  BatchLayout layout;
  DecodeShares shares;
  Band band;
  /// In a block of the decode kernel, and in one of the merge kernel.
  i32 teams, merge_warps;
  tile::Divisor heads_per_k, heads_per_v;
  const void *q_data, *k_data, *v_data;
  void* output_data;
  float* lse_data;
  CacheRows k, v;
  /// Log2 of the rows in a box of the maps.
  i32 box_shift;
  /// Slots of `slot_rows` partial rows, in the workspace. Null if no tile can be cut.
  float* partials;
  i32 slot_rows;
  PartialForm form;
  /// Whether a result may have rows past a sequence's queries.
  bool pads;
  ScoreParameters score;
  TermArrays terms;
  /// With `row_steps`: the `limit` of Q, K, V, the output and LSE, in the units of their offsets.
  i64 offset_limits[5];
};

inline constexpr int kMergeSharedBytes = 8 * kDestinationBytes;

}  // namespace treadle::attention
