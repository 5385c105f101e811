// What is compiled into the decode kernels, and the shared memory that follows from it.
#pragma once

#include "attention/cache_rows.h"
#include "attention/score_parameters.h"
#include "tile/tile_layout.h"

namespace treadle::attention {

/// A row of unfinished attention is O, and then the peak and the sum. In the workspace those are
/// written four times: L2 would fetch the rest of a sector that was written in part.
constexpr int partial_row_floats(int v_size) { return v_size + 8; }

inline constexpr int kMostTeams = 4;
inline constexpr int kDestinationBytes = 64;

/// What the search for pieces has compiled in, and so all that the merge kernel has.
struct PieceConfig {
  /// Which of the batch's arrays exist. Reading them is most of a short launch.
  bool ragged, q_lengths, kv_lengths, kv_starts;
  /// If all offsets count whole rows or single elements: how many of these a row has in Q, K, V,
  /// the output and LSE, or 0 in one that has no offsets. Otherwise all are 0.
  int row_steps[5];
  /// A tile's own keys decide where it is cut, and not where a share ends.
  bool fixed_parts;

  [[nodiscard]] constexpr bool knows_steps() const {
    return (row_steps[0] | row_steps[1] | row_steps[2] | row_steps[3] | row_steps[4]) != 0;
  }
};

/// What it takes to sum and finish partial rows. The merge kernel reads it at run time.
struct PartialForm {
  /// Of four columns, in a row.
  tile::Divisor items;
  bool is_bfloat16, natural, silu, dropout, descales, softmax_terms, bare_statistics;
};

struct DecodeConfig {
  ScoreConfig score;
  int qk_size;
  int v_size;
  PieceConfig search;
  bool paged;
  Loader loader;
  /// No other block reads the same lines of the cache, so L2 need not keep them.
  bool reads_once;
  /// Each row's maximum and sum are written beside LSE.
  bool softmax_terms;
  /// See `store_bare_statistics`.
  bool bare_statistics;
  /// No tile has more than 8 rows, so in P V a warp's other 8 hold what rounding took from the
  /// weights. For a float16 cache.
  bool keeps_remainders;

  /// Warps in a team. They share its keys, and have 16 rows each.
  int team_warps;
  /// Keys in a team's step.
  int key_block;
  int stages;
  /// The most that are to fit an SM, which bounds the registers.
  int warps_per_sm;

  [[nodiscard]] constexpr PartialForm partial_form() const {
    return {.items = tile::Divisor::of(v_size / 4),
            .is_bfloat16 = score.element == Scalar::kBFloat16,
            .natural = score.natural(),
            .silu = score.silu,
            .dropout = score.dropout,
            .descales = is_float8(score.cache),
            .softmax_terms = softmax_terms,
            .bare_statistics = bare_statistics};
  }
  [[nodiscard]] constexpr int tile_rows() const { return 16 * team_warps; }
  /// Tiles and tensor maps count in 16 bits, so they hold FP8 in pairs.
  [[nodiscard]] constexpr int per_column() const { return is_float8(score.cache) ? 2 : 1; }
  /// Of a stage's tiles. The narrowest heads take tile::NarrowTile.
  [[nodiscard]] constexpr int row_bytes() const {
    const bool narrow = 2 * tile::greater(qk_size, v_size) <= tile::kPanelColumns * per_column();
    return tile::kPanelRowBytes / (narrow ? 2 : 1);
  }
  [[nodiscard]] constexpr int stage_bytes() const {
    return key_block * row_bytes() *
           (tile::panel_count(qk_size / per_column()) + tile::panel_count(v_size / per_column()));
  }
  /// A warp's Q, if it is too wide to share the registers with O.
  [[nodiscard]] constexpr int query_bytes() const {
    return qk_size / 4 + v_size / 2 > 128 ? tile::round_up(32 * qk_size, 1024) : 0;
  }
  /// Of the unfinished rows that a team leaves in shared memory.
  [[nodiscard]] constexpr int pooled_row_floats() const { return v_size + 4; }
  /// A team's stages and queries, whose place its partial rows then take.
  [[nodiscard]] constexpr int team_bytes() const {
    const int partial_bytes = tile_rows() * pooled_row_floats() * 4;
    return tile::greater(stages * stage_bytes() + team_warps * query_bytes(),
                         tile::round_up(partial_bytes, 1024));
  }
  /// The teams, the piece's destination, and a barrier for each stage.
  [[nodiscard]] constexpr int shared_bytes(int teams) const {
    return teams * (team_bytes() + 8 * stages) + kDestinationBytes;
  }
};

}  // namespace treadle::attention
