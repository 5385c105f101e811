// What is compiled into the backward kernels for wide heads, and their shared memory.
//
// No SM can hold a tile's gradients at these sizes. But a score then costs 5000 FLOPs, beside which
// a trip through memory is cheap. So one kernel writes P and dS to the workspace, and another
// multiplies them out. That makes five products, each on the tiles of a plain matmul:
//
//   kernel      tile                             product
//   scores      128 queries by 256 keys          S = Q K^T, then dP = dO V^T
//   gradients   128 queries by a piece of Dqk    dQ = dS K
//               128 keys by a piece of Dqk       dK = dS^T Q
//               128 keys by a piece of Dv        dV = P^T dO
//
// They alternate in rounds, which bounds the workspace; see backward_schedule.h.
#pragma once

#include "attention/score_parameters.h"
#include "tile/scalars.h"
#include "tile/tile_layout.h"

namespace treadle::attention::wide_backward {

/// Queries in a strip, and keys in a tile of dK or dV. Each of two consumers has 64.
inline constexpr int kTileRows = 128;
inline constexpr int kBlockKeys = 256;
/// The depth of the products in one stage.
inline constexpr int kStep = tile::kPanelColumns;
inline constexpr int kBlockPanels = kBlockKeys / kStep;
/// What fits both the registers and four stages.
inline constexpr int kWidestPiece = 320;
/// P and dS.
inline constexpr int kBlockBytes = 2 * tile::tile_bytes(kTileRows, kBlockKeys);

/// A gradient's columns, cut into as few runs of whole panels as fit an accumulator.
struct Pieces {
  int size;
  /// The most columns in one.
  int most;

  [[nodiscard]] constexpr int count() const { return tile::ceil_div(size, most); }
  /// Of each but the last.
  [[nodiscard]] constexpr int width() const {
    return tile::ceil_div(tile::panel_count(size), count()) * tile::kPanelColumns;
  }
  [[nodiscard]] constexpr int last_width() const { return size - (count() - 1) * width(); }
};

struct Config {
  ScoreConfig score;
  int qk_size;
  int v_size;
  bool bias_gradient;

  /// Keys in a tile of the scores' kernel. Where dS takes more than P, dP and delta, it is half a
  /// block, whose S and dP both fit the registers.
  [[nodiscard]] constexpr int tile_keys() const {
    const bool has_slope = score.softcap || score.function.kept != Kept::kNothing;
    return has_slope || score.dropout || bias_gradient ? kBlockKeys / 2 : kBlockKeys;
  }
  [[nodiscard]] constexpr Pieces qk_pieces() const { return {qk_size, kWidestPiece}; }
  [[nodiscard]] constexpr Pieces v_pieces() const { return {v_size, kWidestPiece}; }
};

inline constexpr int kThreads = 384;
inline constexpr int kPlanThreads = 256;
inline constexpr int kStages = 4;
inline constexpr int kWorkStages = 2;
inline constexpr int kWorkBytes = 64;

// Offsets in bytes. A stage has 64 by 64 elements for each consumer, then four times that for both.
inline constexpr int kSquareBytes = tile::tile_bytes(64, 64);
inline constexpr int kStageBytes = 6 * kSquareBytes;
/// The kernel of the gradients has no outboxes, and a panel more in each stage.
inline constexpr int kGradientsStageBytes =
    2 * kSquareBytes + tile::tile_bytes(kStep, kWidestPiece);
/// Two buffers of 16 rows for each consumer warp, through which P and dS leave.
inline constexpr int kOutboxAt = kStages * kStageBytes;
inline constexpr int kWorkAt = kOutboxAt + 4 * kSquareBytes;
static_assert(kStages * kGradientsStageBytes <= kWorkAt);
inline constexpr int kRingsAt = kWorkAt + kWorkStages * kWorkBytes;
inline constexpr int kSharedBytes = kRingsAt + 16 * (kStages + kWorkStages);

}  // namespace treadle::attention::wide_backward
