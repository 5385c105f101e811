// What is compiled into one pass of the sm80 backward kernel, and its shared memory. The passes and
// the names of their tensors are those of attention/backward_config.h.
#pragma once

#include "attention/backward_parameters.h"

namespace treadle::attention::sm80_backward {

/// How a team of warps shares out a gradient, in squares of 16 x 16. A warp has `rows` adjacent
/// rows of squares, and `columns` columns of them that lie `column_warps` apart.
struct TeamShare {
  int column_warps, rows, columns;

  /// The fewest products for each warp, and then the fewest reads of shared memory.
  static constexpr TeamShare of(int warps, int tile_rows, int size) {
    TeamShare best = {};
    for (int row_warps = 1; row_warps <= tile::lesser(warps, tile_rows / 16); row_warps *= 2) {
      const TeamShare share = {warps / row_warps, tile_rows / 16 / row_warps,
                               tile::ceil_div(size, 16 * warps / row_warps)};
      if (row_warps == 1 || share.cost() < best.cost()) best = share;
    }
    return best;
  }

  [[nodiscard]] constexpr int registers() const { return 8 * rows * columns; }
  [[nodiscard]] constexpr int cost() const { return registers() + rows + columns; }
};

struct Config {
  ScoreConfig score;
  int qk_size;
  int v_size;
  bool device_lengths;
  MaskForm mask;

  bool by_keys;
  bool bias_gradient;
  /// By keys, also adds each block's share of dQ to sums in the workspace.
  bool sums_queries;
  /// Uses stmatrix, and adds four of those sums at once. That needs compute capability 9.0.
  bool since_hopper;

  // All of these are powers of two.
  int warps;
  /// Held rows in a tile, and streamed rows in a step. Under a plan, at most 128 and 64.
  int rows, block;
  /// 1 or 2.
  int stages;
  /// The piece of the scores that a warp computes at a time.
  int piece_rows, piece_columns;

  [[nodiscard]] constexpr bool planned() const { return mask != MaskForm::kNone; }
  [[nodiscard]] constexpr int threads() const { return 32 * warps; }
  [[nodiscard]] constexpr int element_bytes() const {
    return score.element == Scalar::kFloat32 ? 4 : 2;
  }
  [[nodiscard]] constexpr int tile_bytes(int tile_rows, int columns) const {
    return tile::tile_bytes(tile_rows, columns * element_bytes() / 2);
  }
  /// Queries whose statistics are kept together: those of a stage, or else of the tile.
  [[nodiscard]] constexpr int queries() const { return score.silu ? 0 : (by_keys ? block : rows); }
  [[nodiscard]] constexpr int query_bytes() const { return queries() * (score.dropout ? 16 : 8); }

  /// By keys, half of the warps compute dK and the others dV.
  [[nodiscard]] constexpr int team_warps() const { return by_keys ? warps / 2 : warps; }
  [[nodiscard]] constexpr TeamShare share(bool second) const {
    return TeamShare::of(team_warps(), rows, second ? v_size : qk_size);
  }
  [[nodiscard]] constexpr int gradient_registers() const {
    return tile::greater(share(false).registers(), by_keys ? share(true).registers() : 0);
  }
};

inline constexpr int kWorkBytes = kBackwardWorkBytes + 48;

/// Offsets in bytes.
struct SharedLayout {
  int held_qk, held_v, qk, v, terms, queries, work, bytes;
};

constexpr SharedLayout shared_layout(const Config& config) {
  SharedLayout at = {};
  const auto take = [&at](int bytes) { return (at.bytes += bytes) - bytes; };
  at.held_qk = take(config.tile_bytes(config.rows, config.qk_size));
  at.held_v = take(config.tile_bytes(config.rows, config.v_size));
  at.qk = take(config.stages * config.tile_bytes(config.block, config.qk_size));
  at.v = take(config.stages * config.tile_bytes(config.block, config.v_size));
  at.terms = take(config.tile_bytes(config.rows, (config.by_keys ? 2 : 1) * config.block));
  at.queries = take((config.by_keys ? config.stages : 1) * config.query_bytes());
  at.work = take(2 * kWorkBytes);
  return at;
}

/// The tensor maps are not used.
struct Parameters : BackwardParameters {
  const void *held_qk_data, *held_v_data, *streamed_qk_data, *streamed_v_data;
  QuerySums query_sums;
};

}  // namespace treadle::attention::sm80_backward
