// What is compiled into the forward kernel for wide heads, and the shared memory that follows.
#pragma once

#include "attention/cache_rows.h"
#include "attention/decode_config.h"
#include "attention/score_parameters.h"
#include "tile/tile_layout.h"

namespace treadle::attention {

/// Queries in a tile, and keys in a block.
inline constexpr int kWideRows = 64;
inline constexpr int kWidePanelBytes = kWideRows * tile::kPanelRowBytes;
inline constexpr int kWideThreads = 512;
inline constexpr int kWideWorkStages = 3;
inline constexpr int kWideWorkBytes = 128;
inline constexpr int kWideWeightStages = 2;
inline constexpr int kMostWideSlots = 8;

/// Where a block's tiles come from.
enum class Walk : int {
  /// Equal lengths; see FixedOrder.
  kFixed,
  /// The table of sequence_table.cuh.
  kTable,
  /// Equal shares of the keys; see decode_pieces.cuh.
  kPieces,
  /// One token's units after another's, for sparse attention. They are claimed if there is a
  /// counter.
  kInTurn
};

/// Sparse attention: each sequence is one token, and its keys are the rows that its indices name.
/// Its page table holds them, for pages of one row.
struct SelectionConfig {
  bool present;
  bool indexer_lse;
  /// If not 0, the columns from here on are 16-bit, and lie in a tensor of their own.
  int narrow_columns;
  /// If not 0, each run of this many FP8 columns has a scale.
  int scale_run;

  /// How many of `count` columns from `first` lie in the main tensor.
  [[nodiscard]] constexpr int stored_columns(int first, int count) const {
    return narrow_columns == 0 ? count : tile::clamp(narrow_columns - first, 0, count);
  }
};

struct WideConfig {
  ScoreConfig score;
  /// Of Q and K. In the latent form it is at most one panel, and may be 0.
  int qk_size;
  int v_size;
  /// The scores are Qv V^T + Q K^T, so one copy of V serves both products. K is then the "tail".
  bool latent;
  /// Qv has a layout of its own, and is not the first columns of Q's rows.
  bool qv_apart;
  bool softmax_terms;
  Loader loader;
  Walk walk;
  /// For the last two walks.
  DecodeConfig pieces;
  SelectionConfig selection;

  /// The first panels of the queries, which stay in registers.
  int held_panels;
  int slots;
  /// Value warpgroups, counted from the last, whose P V waits for the next block's Q K^T.
  int delayed;
  /// For each thread of the first warpgroup.
  int producer_registers;

  [[nodiscard]] constexpr bool widens() const { return is_float8(score.cache); }

  /// The slot of a block's second half frees up too late to wait for it before the P V of the block
  /// before.
  [[nodiscard]] constexpr bool widens_late() const { return widens() && latent && slots < 6; }

  /// ptxas keeps 26 registers apart from the sums.
  [[nodiscard]] constexpr int value_registers() const {
    return tile::round_up(value_columns(0) / 2 + 32, 8);
  }
  [[nodiscard]] constexpr int score_registers() const {
    return tile::lesser(512 - producer_registers - 2 * value_registers(), 232);
  }

  /// The columns that the scores sum over, apart from the tail.
  [[nodiscard]] constexpr int depth() const { return latent ? v_size : qk_size; }
  [[nodiscard]] constexpr bool has_tail() const { return latent && qk_size > 0; }
  [[nodiscard]] constexpr int depth_panels() const { return tile::panel_count(depth()); }
  [[nodiscard]] constexpr int resting_panels() const { return depth_panels() - held_panels; }

  /// A chunk is the panels of one block that share a slot.
  [[nodiscard]] constexpr int value_chunks() const { return v_size > tile::kPanelColumns ? 2 : 1; }
  [[nodiscard]] constexpr int value_chunk_panels() const {
    return tile::ceil_div(tile::panel_count(v_size), 2);
  }
  [[nodiscard]] constexpr int slot_panels() const {
    return latent ? value_chunk_panels()
                  : tile::greater(value_chunk_panels(), tile::ceil_div(depth_panels(), 3));
  }
  [[nodiscard]] constexpr int key_chunks() const {
    return tile::ceil_div(depth_panels(), slot_panels());
  }
  [[nodiscard]] constexpr int query_chunks() const {
    return tile::ceil_div(held_panels, slot_panels());
  }
  /// A block's P takes the place of its tail. With this many, whoever has a slot for a block's last
  /// chunk has a place for its tail too.
  [[nodiscard]] constexpr int weight_panels() const {
    return has_tail() ? tile::ceil_div(slots, value_chunks()) : kWideWeightStages;
  }
  /// The columns of O that a value warpgroup owns.
  [[nodiscard]] constexpr int value_columns(int group) const {
    const int first = tile::lesser(v_size, value_chunk_panels() * tile::kPanelColumns);
    return group == 0 ? first : v_size - first;
  }
};

/// Offsets in bytes.
struct WideSharedLayout {
  int slots, queries, weights, factors, indices, work;
  int slot_ring, slot_barriers, query_ring, weight_ring, turns, work_ring;
  int claim, claim_barriers, bytes;
};

constexpr WideSharedLayout shared_layout(const WideConfig& config) {
  WideSharedLayout at = {};
  const auto take = [&at](int bytes) { return (at.bytes += bytes) - bytes; };
  at.slots = take(config.slots * config.slot_panels() * kWidePanelBytes);
  at.queries = take((config.resting_panels() + (config.has_tail() ? 1 : 0)) * kWidePanelBytes);
  at.weights = take(config.weight_panels() * kWidePanelBytes);
  at.factors = take(kWideWeightStages * kWideRows * 4);
  at.indices = take(config.selection.present ? config.slots * kWideRows * 4 : 0);
  at.work = take(kWideWorkStages * kWideWorkBytes);
  at.claim = take(16);
  at.slot_ring = take(config.slots * 16);
  at.slot_barriers = take(3 * config.slots * 8);
  at.query_ring = take(16);
  at.weight_ring = take(kWideWeightStages * 16);
  at.turns = take(kWideWeightStages * 16);
  at.work_ring = take(kWideWorkStages * 16);
  at.claim_barriers = take(16);
  return at;
}

}  // namespace treadle::attention
