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

#include "attention/score_parameters.h"
#include "tile/scalars.h"
#include "tile/tile_layout.h"

namespace treadle::attention {

struct BackwardConfig {
  ScoreConfig score;
  int qk_size;
  int v_size;
  /// Lengths or offsets are on the device, so tiles come from the table of sequence_table.cuh.
  bool device_lengths;

  bool by_keys;
  /// Wide heads have registers for only one of dK and dV at a time.
  bool first_gradient;
  bool second_gradient;
  bool bias_gradient;
  /// By keys, also adds each block's share of dQ to sums in the workspace; see
  /// backward_query_sums.cuh.
  bool sums_queries;

  int consumers;
  /// Streamed rows in a step.
  int block;
  int stages;
  int held_stages;
  /// The held tiles move on into registers, which halves what the score products read.
  bool held_in_registers;

  [[nodiscard]] constexpr int threads() const { return 128 * (consumers + 1); }
  [[nodiscard]] constexpr int qk_depth() const { return tile::round_up(qk_size, 16); }
  [[nodiscard]] constexpr int v_depth() const { return tile::round_up(v_size, 16); }
  /// dV alone needs no dP, and so no held V.
  [[nodiscard]] constexpr int held_bytes() const {
    return tile::tile_bytes(64, qk_size) + (first_gradient ? tile::tile_bytes(64, v_size) : 0);
  }
  /// By keys, each stage also has the LSE, delta and dropout key of its queries.
  [[nodiscard]] constexpr int statistics_bytes() const {
    return by_keys ? block * (score.dropout ? 16 : 8) : 0;
  }

  /// With `sums_queries`, the two consumers split a block's dQ by queries, or else by columns.
  [[nodiscard]] constexpr bool splits_by_queries() const { return qk_size <= 64; }

  /// Gradients, scores, dP and the held tiles.
  [[nodiscard]] constexpr int tile_registers() const {
    const int gradients = (first_gradient ? qk_size / 2 : 0) + (second_gradient ? v_size / 2 : 0);
    const int scores = first_gradient ? block + (score.softcap ? block / 2 : 0) : block * 3 / 4;
    const int held = qk_depth() / 4 + (first_gradient ? v_depth() / 4 : 0);
    return gradients + scores + (held_in_registers ? held : 0);
  }
};

inline constexpr int kBackwardWorkStages = 4;
inline constexpr int kBackwardWorkBytes = 160;

/// Offsets in bytes.
struct BackwardSharedLayout {
  int held, qk, v, score_gradients, query_sums, statistics, work, held_rings, qk_ring, v_ring,
      work_ring, claim_barrier, bytes;
};

constexpr BackwardSharedLayout shared_layout(const BackwardConfig& config) {
  BackwardSharedLayout at = {};
  const auto take = [&at](int bytes) { return (at.bytes += bytes) - bytes; };
  at.held = take(config.consumers * config.held_stages * config.held_bytes());
  at.qk = take(config.stages * tile::tile_bytes(config.block, config.qk_size));
  at.v = take(config.stages * tile::tile_bytes(config.block, config.v_size));
  if (config.sums_queries) {
    at.score_gradients = take(2 * config.consumers * tile::tile_bytes(64, config.block));
    at.query_sums = take(config.splits_by_queries() ? 0 : config.consumers * 64 * 64 * 4);
  }
  at.statistics = take(config.stages * config.statistics_bytes());
  at.work = take(kBackwardWorkStages * kBackwardWorkBytes);
  at.held_rings = take(config.consumers * config.held_stages * 16);
  at.qk_ring = take(config.stages * 16);
  at.v_ring = take(config.stages * 16);
  at.work_ring = take(kBackwardWorkStages * 16);
  at.claim_barrier = take(8);
  return at;
}

}  // namespace treadle::attention
