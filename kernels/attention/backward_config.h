// What is compiled into one pass of the sm90 backward kernel, and its shared memory.
//
// A pass holds two tiles of 64 rows for each consumer, and streams two more tensors past them:
//
//   pass         held    streamed   scores    first gradient   second gradient
//   by queries   Q, dO   K, V       Q K^T     dQ = dS K
//   by keys      K, V    Q, dO      K Q^T     dK = dS^T Q      dV = P^T dO
//
// Of each pair, the tensor with Dqk columns is called "qk" and the one with Dv columns "v".
#pragma once

#include "attention/mask_plan.h"
#include "attention/score_parameters.h"
#include "tile/scalars.h"
#include "tile/tile_layout.h"

namespace treadle::attention {

struct BackwardConfig {
  ScoreConfig score;
  int qk_size;
  int v_size;
  /// Lengths or offsets are on the device, so tiles may come from sequence_table.cuh.
  bool device_lengths;

  bool by_keys;
  /// By keys, for heads too wide for dK and dV to share the registers: both consumers take the same
  /// 64 keys. One computes P and dV, and hands P to the other, which computes dP and dK.
  bool split_roles;
  bool bias_gradient;
  /// By keys, also adds each block's share of dQ to sums in the workspace; see
  /// backward_query_sums.cuh.
  bool sums_queries;

  /// With one, two blocks share an SM.
  int consumers;
  /// Streamed rows in a step.
  int block;
  int stages;
  int held_stages;
  /// The held tiles move on into registers, which halves what the score products read.
  bool held_in_registers;
  /// A plan needs `device_lengths`, since its tiles differ in cost, and a `block` that divides 128.
  MaskForm mask = MaskForm::kNone;
  /// It serves the parts of tile_cuts.h. The code for those slows even the launches without.
  bool cuts = false;

  [[nodiscard]] constexpr bool planned() const { return mask != MaskForm::kNone; }
  /// Whether it has a twin that `cuts`.
  [[nodiscard]] constexpr bool may_cut() const { return !planned(); }
  [[nodiscard]] constexpr int blocks_per_sm() const { return consumers == 1 ? 2 : 1; }
  [[nodiscard]] constexpr int threads() const { return 128 * (consumers + 1); }
  [[nodiscard]] constexpr int qk_depth() const { return tile::round_up(qk_size, 16); }
  [[nodiscard]] constexpr int v_depth() const { return tile::round_up(v_size, 16); }
  /// Sets of 64 held rows in a tile.
  [[nodiscard]] constexpr int row_groups() const { return split_roles ? 1 : consumers; }
  [[nodiscard]] constexpr int held_bytes() const {
    return tile::tile_bytes(64, qk_size) + tile::tile_bytes(64, v_size);
  }
  /// By keys, each stage also has the LSE, delta and dropout key of its queries.
  [[nodiscard]] constexpr bool streams_statistics() const { return by_keys && !score.silu; }
  /// One pass over wide heads has no room for those keys, so there each warp loads its own.
  [[nodiscard]] constexpr bool streams_dropout() const {
    return score.dropout && (!sums_queries || splits_by_queries());
  }
  [[nodiscard]] constexpr int statistics_bytes() const {
    return streams_statistics() ? block * (streams_dropout() ? 16 : 8) : 0;
  }

  /// With `sums_queries`, the two consumers split a block's dQ by queries, or else by columns.
  [[nodiscard]] constexpr bool splits_by_queries() const { return qk_size <= 64; }

  /// With split roles a score function's slope goes with the weight, unless that cannot carry it:
  /// dropout takes the sign.
  [[nodiscard]] constexpr bool hands_over_kept() const {
    const Kept kept = score.function.kept;
    return split_roles && (kept == Kept::kRawScore || (kept == Kept::kSlope && score.dropout));
  }

  /// Gradients, scores, dP and the held tiles.
  [[nodiscard]] constexpr int tile_registers() const {
    const int capped = score.softcap || score.function.kept != Kept::kNothing ? block / 2 : 0;
    const int held_qk = held_in_registers ? qk_depth() / 4 : 0;
    const int held_v = held_in_registers ? v_depth() / 4 : 0;
    if (split_roles) {
      const int taken = hands_over_kept() ? capped : 0;
      return block + tile::greater(v_size / 2 + held_qk + capped, qk_size / 2 + held_v + taken);
    }
    return qk_size / 2 + (by_keys ? v_size / 2 : 0) + block + capped + held_qk + held_v;
  }
};

inline constexpr int kBackwardWorkStages = 4;
inline constexpr int kBackwardWorkBytes = 160;

/// Offsets in bytes.
struct BackwardSharedLayout {
  int held, qk, v, score_gradients, query_sums, weights, statistics, work, held_rings, qk_ring,
      v_ring, work_ring, claim_barrier, cell_ring, bytes;
};

constexpr BackwardSharedLayout shared_layout(const BackwardConfig& config) {
  BackwardSharedLayout at = {};
  const auto take = [&at](int bytes) { return (at.bytes += bytes) - bytes; };
  at.held = take(config.row_groups() * config.held_stages * config.held_bytes());
  at.qk = take(config.stages * tile::tile_bytes(config.block, config.qk_size));
  at.v = take(config.stages * tile::tile_bytes(config.block, config.v_size));
  if (config.sums_queries) {
    at.score_gradients = take(2 * config.consumers * tile::tile_bytes(64, config.block));
    at.query_sums = take(config.splits_by_queries() ? 0 : config.consumers * 64 * 64 * 4);
  }
  const int handed_over = config.hands_over_kept() ? 2 : 1;
  at.weights = take(config.split_roles ? handed_over * 2 * 64 * config.block * 4 : 0);
  at.statistics = take(config.stages * config.statistics_bytes());
  at.work = take(kBackwardWorkStages * kBackwardWorkBytes);
  at.held_rings = take(config.consumers * config.held_stages * 16);
  at.qk_ring = take(config.stages * 16);
  at.v_ring = take(config.stages * 16);
  at.work_ring = take(kBackwardWorkStages * 16);
  at.claim_barrier = take(8);
  at.cell_ring = take(cell_ring_bytes(config.mask, config.consumers));
  return at;
}

}  // namespace treadle::attention
