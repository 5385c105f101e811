// What the kernels of this folder have compiled in, and what they take at launch.
#pragma once

#include "selection/sequences.h"
#include "tile/tensor_map.h"
#include "tile/tile_layout.h"

namespace treadle::selection {

/// The rows of a wgmma: the keys in a step, or in a piece of a block.
inline constexpr int kTileRows = 64;
inline constexpr int kWarpgroupThreads = 128;
/// Of the kernels that use no tensor cores.
inline constexpr int kPlainThreads = 256;

constexpr int panels_of(int row_bytes) { return tile::ceil_div(row_bytes, tile::kPanelRowBytes); }
constexpr int rows_bytes(int rows, int row_bytes) {
  return rows * panels_of(row_bytes) * tile::kPanelRowBytes;
}

struct ScoreConfig {
  /// Of a group.
  int heads;
  int row_bytes;
  int warpgroups;
  /// Of a warpgroup.
  int tokens;
  int stages;
  int pool;
  bool is_exponential, gathers, has_k_descale;
  /// Launches that share out the heads, where their Q would not fit. Each adds to the last's
  /// scores.
  int passes = 1;

  /// Of a pass.
  [[nodiscard]] constexpr int padded_heads() const {
    return tile::round_up(tile::ceil_div(heads, passes), 8);
  }
  [[nodiscard]] constexpr int width() const { return tokens * padded_heads(); }
  /// The panels of a stage. A row of K takes `slabs` stages.
  [[nodiscard]] constexpr int slab() const {
    return panels_of(row_bytes) % 3 == 0 ? 3 : panels_of(row_bytes) % 2 == 0 ? 2 : 1;
  }
  [[nodiscard]] constexpr int slabs() const { return panels_of(row_bytes) / slab(); }
  [[nodiscard]] constexpr int stage_bytes() const {
    return slab() * kTileRows * tile::kPanelRowBytes;
  }
  [[nodiscard]] constexpr int q_bytes() const { return rows_bytes(width(), row_bytes); }
  /// Q, the stages, their barriers, and a factor for each column.
  [[nodiscard]] constexpr int shared_bytes() const {
    return warpgroups * (q_bytes() + 4 * width()) + stages * (stage_bytes() + 16);
  }
};

/// What every kernel on Q and K takes.
struct Operands {
  Strided q, k, indices;
  Sequences sequences;
  Chunk chunk;
  i32 groups;
  /// Of the scores or the indices.
  i32 columns;
  float scale;
};

struct ScoreParameters {
  tile::TensorMap k_map;
  Operands operands;
  /// The factors are the weights or the LSE.
  Strided factors, q_descale, k_descale, scores;
  /// For a top-k: where each row's competing scores end. Hidden scores are then left unwritten.
  Strided lengths;
  i32 reserved_first, reserved_last;
  /// A block takes so many steps of one run of tokens.
  i32 split_steps, splits;
  /// Of the pass, within a group.
  i32 first_head = 0;
};

/// Gradients of K or V that many blocks add to: rows of floats, or of 64-bit fixed point. Each 16
/// columns lie in the order that a quad holds them.
struct Sums {
  void* data;
  /// For fixed point: the bits of a bound on what one query adds.
  u32* bound;
  i32 keys, groups, queries;
};

struct ClearParameters {
  void* data;
  /// Of 16 bytes.
  i64 units;
};

struct FinishParameters {
  Sums sums;
  Strided result;
  i64 rows;
  float scale;
};

struct ScoreGradientConfig {
  int heads, size;
  bool gathers, is_fixed_point;

  /// The rows that a token has in a tile of Q. More heads take several tiles.
  [[nodiscard]] constexpr int token_rows() const {
    int rows = gathers ? kTileRows : 8;
    while (rows < heads && rows < kTileRows) rows *= 2;
    return rows;
  }
  [[nodiscard]] constexpr int tokens() const { return kTileRows / token_rows(); }
  [[nodiscard]] constexpr int head_tiles() const { return tile::ceil_div(heads, kTileRows); }
  [[nodiscard]] constexpr int shared_bytes() const {
    return 3 * rows_bytes(kTileRows, 2 * size) + 2 * 4 * kTileRows * (tokens() + 2);
  }
};

struct ScoreGradientParameters {
  Operands operands;
  Strided weights, gradient, q_gradient, weight_gradient;
  Sums k_sums;
  /// By keys, a sequence's queries are shared among so many blocks.
  i32 splits;
};

struct AttentionConfig {
  int heads, size, value_size;

  [[nodiscard]] constexpr int pair_bytes() const {
    return rows_bytes(kTileRows, 2 * size) + rows_bytes(kTileRows, 2 * value_size);
  }
  /// K, V and a tile of Q.
  [[nodiscard]] constexpr int forward_bytes() const {
    return pair_bytes() + rows_bytes(kTileRows, 2 * size);
  }
  /// K, V, the stages of Q and dO, dS, and three words for each row of two steps.
  [[nodiscard]] constexpr int backward_bytes(int stages) const {
    return (1 + stages) * pair_bytes() + rows_bytes(kTileRows, 2 * kTileRows) +
           2 * 3 * 4 * kTileRows;
  }
};

// The partial result of a visit is laid out so that a warp's store is contiguous: as (32 columns,
// head, 32), with each 32 in the order that a quad holds them.
inline constexpr int kPartialColumns = 32;

/// The elements for each head.
constexpr int partial_pitch(int size) { return tile::round_up(size, kPartialColumns); }
/// `row` counts the heads of all visits.
constexpr i64 partial_start(u32 row, u32 heads, int size) {
  return i64{row / heads * heads} * partial_pitch(size) + row % heads * kPartialColumns;
}

/// A query that has chosen a block.
struct alignas(16) Visit {
  i32 row;
  /// Its number among the chunk's (batch, row, group, slot).
  i32 choice;
  /// The keys that it sees, from the block's first.
  i32 visible;
};

/// The work of one thread block: a run of the visits to a piece of a block of keys.
struct alignas(16) Item {
  i32 batch, group;
  i32 piece, first_key, keys;
  i32 first_visit, visits;
};

struct ListCounts {
  i32 visits, items;
};

/// A bucket is a block of keys of one batch entry and group.
struct VisitLists {
  /// For each batch entry and group. Their items run one group after another, so that its rows of
  /// Q can stay in L2.
  ListCounts* counts;
  /// For each bucket, a bit for each of the chunk's rows; and where the visits of each word start.
  i32 *marks, *starts;
  /// For each choice: whether it is a visit.
  bool* is_visit;
  Visit* visits;
  Item* items;
  i32 buckets, words;
  /// The most visits in an item, and the most items of a batch entry and group.
  i32 item_visits, item_room;
};

enum class ListStep { kMark, kCount, kPlace };

struct AttentionParameters {
  Operands operands;
  Strided v, output, lse, gradient, q_gradient;
  VisitLists lists;
  ListStep step;
  i32 block_size, pieces;
  /// For each piece of each choice, a row for each head of the group: of O, or of Q's gradient.
  void* partials;
  float* partial_lse;
  /// (batch, row, head): the products of O and its gradient.
  Strided deltas;
  Sums k_sums, v_sums;
};

}  // namespace treadle::selection
