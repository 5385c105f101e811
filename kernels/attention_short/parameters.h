// What the host gives the kernels for short sequences, and how they lay out shared memory.
//
// Shared memory holds strips of 16 rows. Their number is set at the launch, as is that of the
// warps, so one kernel serves every length and a short one leaves room for more blocks.
#pragma once

#include "attention/backward_parameters.h"
#include "attention/band.h"

namespace treadle::attention {

inline constexpr int kStripRows = 16;
inline constexpr int kMostShortWarps = 8;
inline constexpr int kShortTableThreads = 64;

struct ShortConfig {
  ScoreConfig score;
  int qk_size, v_size;
  /// The blocks of `kMostShortWarps` that are to fit an SM, which bounds the registers.
  int blocks_per_sm = 1;
  /// The backward pass adds dS to the sums of dBias.
  bool bias_gradient = false;

  [[nodiscard]] constexpr int qk_bytes() const { return tile::tile_bytes(kStripRows, qk_size); }
  [[nodiscard]] constexpr int v_bytes() const { return tile::tile_bytes(kStripRows, v_size); }
};

/// Offsets in bytes. The strips of K come first.
struct ShortForwardLayout {
  i32 v, q, sequence, bytes;

  static constexpr ShortForwardLayout of(const ShortConfig& config, i32 key_strips, i32 warps) {
    ShortForwardLayout at = {};
    at.v = key_strips * config.qk_bytes();
    at.q = at.v + key_strips * config.v_bytes();
    at.sequence = at.q + warps * config.qk_bytes();
    at.bytes = at.sequence + static_cast<i32>(sizeof(Sequence));
    return at;
  }
};

struct ShortForwardParameters {
  const void *q, *k, *v;
  void* output;
  float* lse;
  BatchLayout layout;
  /// Null unless a tensor is ragged.
  Sequence* table;
  Band band;
  ScoreParameters score;
  ShortForwardLayout at;
  i32 warps;
  /// A unit is the `group` of query heads that share K and V.
  tile::Divisor group, units;
  tile::Divisor heads_per_k, heads_per_v;
};

/// What the backward pass needs of a query.
struct alignas(16) ShortQuery {
  QueryStatistics statistics;
  DropoutRow dropout;
};

/// Offsets in bytes, for one strip of each tensor to a warp. The strips of K come first.
struct ShortBackwardLayout {
  i32 v, q, output_gradient, scratch, scratch_stride, queries, sequence, bytes;

  static constexpr ShortBackwardLayout of(const ShortConfig& config, i32 warps) {
    ShortBackwardLayout at = {};
    at.v = warps * config.qk_bytes();
    at.q = at.v + warps * config.v_bytes();
    at.output_gradient = at.q + warps * config.qk_bytes();
    at.scratch = at.output_gradient + warps * config.v_bytes();
    // It holds a strip of O, and later the warp's keys by all queries of dS.
    at.scratch_stride =
        tile::greater(config.v_bytes(), tile::tile_bytes(kStripRows, warps * kStripRows));
    at.queries = at.scratch + warps * at.scratch_stride;
    at.sequence = at.queries + warps * kStripRows * static_cast<i32>(sizeof(ShortQuery));
    at.bytes = at.sequence + static_cast<i32>(sizeof(BackwardSequence));
    return at;
  }
};

struct ShortBackwardParameters {
  const void *q, *k, *v, *output, *output_gradient;
  const float *lse, *lse_gradient;
  void *q_gradient, *k_gradient, *v_gradient;
  BackwardLayout layout;
  /// Null unless a tensor is ragged.
  BackwardSequence* table;
  /// These two have keys as rows.
  Band band;
  ScoreParameters score;
  /// What dQ and dK are multiplied by.
  float scale;
  BiasSums bias_sums;
  ShortBackwardLayout at;
  i32 warps;
  /// A unit is a head of K and V, with its `group` of query heads.
  i32 group;
  tile::Divisor units;
};

}  // namespace treadle::attention
