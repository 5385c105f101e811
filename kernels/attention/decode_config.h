// What is compiled into the decode kernels, and the shared memory that follows from it.
#pragma once

#include "attention/score_parameters.h"
#include "tile/scalars.h"

namespace treadle::attention {

/// A row of unfinished attention is O, then the peak and the sum, padded to 16 bytes.
constexpr int partial_row_floats(int v_size) { return v_size + 4; }

struct DecodeConfig {
  ScoreConfig score;
  int qk_size;
  int v_size;
  bool ragged;
  bool paged;

  /// Warps in a team. They share its keys, and have 16 rows each.
  int team_warps;
  /// Keys in a team's step.
  int key_block;
  int stages;
  /// The most that are to fit an SM, which bounds the registers.
  int warps_per_sm;

  [[nodiscard]] constexpr int tile_rows() const { return 16 * team_warps; }
  [[nodiscard]] constexpr int cache_bytes() const { return is_float8(score.cache) ? 1 : 2; }
  /// ldmatrix reads 32 bytes of a row. An odd number of 16-byte chunks spreads rows over the banks.
  [[nodiscard]] constexpr int pitch(int size) const {
    return tile::round_up(size * cache_bytes(), 32) + 16;
  }
  [[nodiscard]] constexpr int stage_bytes() const {
    return key_block * (pitch(qk_size) + pitch(v_size));
  }
  /// A team's stages, which then take its partial rows.
  [[nodiscard]] constexpr int team_bytes() const {
    return tile::greater(stages * stage_bytes(), tile_rows() * partial_row_floats(v_size) * 4);
  }
};

}  // namespace treadle::attention
