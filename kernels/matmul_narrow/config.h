// What the narrow matmul kernel has compiled in, and the layout of its shared memory.
#pragma once

#include "tile/scalars.h"

namespace treadle::narrow {

enum class Weights { kE2M1, kInt4, kE4M3, kE5M2, kInt8, kUInt8 };
enum class Scales { kNone, kE4M3, kE8M0, kFloat16, kBFloat16, kFloat32 };

/// Bytes of each line of weights in a stage. A line is a column of B.
inline constexpr int kLineBytes = 128;
/// The warps of a team take one slice of those bytes each.
inline constexpr int kSlices = 4;
inline constexpr int kSliceBytes = kLineBytes / kSlices;
inline constexpr int kTeamThreads = 32 * kSlices;
inline constexpr int kLoaderThreads = 128;
/// One product takes a tile of lines by a block of A's rows.
inline constexpr int kTileLines = 16;
inline constexpr int kBlockRows = 8;
inline constexpr int kMostStages = 16;

struct Config {
  Weights weights;
  Scales scales;
  bool is_bfloat16;
  bool scales_are_swizzled;
  /// Lines of scales may start inside a word. Those of two bytes always count as ragged.
  bool scales_are_ragged;
  int products;
  bool is_split;
  bool is_grouped, gathers, scatters;
  bool reads_once;
  /// What a block takes at a time: blocks of rows, by tiles of each view of B.
  int row_blocks, tiles;
  int teams;
  int stages;
  /// Blocks of rows whose sums go through shared memory together.
  int round_blocks;
  /// The inputs of the epilogue's first round are loaded before the products.
  bool loads_early;

  [[nodiscard]] constexpr bool is_packed() const { return weights <= Weights::kInt4; }
  [[nodiscard]] constexpr int stage_depth() const { return kLineBytes * (is_packed() ? 2 : 1); }
  [[nodiscard]] constexpr int rows() const { return kBlockRows * row_blocks; }
  [[nodiscard]] constexpr int columns() const { return kTileLines * tiles; }
  [[nodiscard]] constexpr int lines() const { return products * columns(); }
  [[nodiscard]] constexpr int team_tiles() const { return tile::ceil_div(products * tiles, teams); }
  [[nodiscard]] constexpr int consumer_threads() const { return teams * kTeamThreads; }
  [[nodiscard]] constexpr int threads() const { return kLoaderThreads + consumer_threads(); }
  [[nodiscard]] constexpr int consumer_registers() const {
    if (teams == 2)
      return gathers ? 216 : scale_words() * lines() <= 4 * kLoaderThreads ? 232 : 224;
    return teams == 1 ? 255 : gathers ? 144 : 152;
  }
  /// After a consumer's sums, a stage's weights and scales, a run of A, and addresses.
  [[nodiscard]] constexpr int spare_registers() const {
    const int scaling = !scales_sums() ? 0 : scale_size() == 2 ? 44 : 28;
    const int others = 40 + scaling + (is_grouped ? 16 : 0);
    return tile::lesser(consumer_registers(), 224) - (4 * row_blocks + 6) * team_tiles() -
           4 * row_blocks - others;
  }

  /// Whether every weight times every scale is exact in 16 bits. If not, sums are scaled.
  [[nodiscard]] constexpr bool scales_weights() const {
    return weights == Weights::kE2M1 &&
           (scales == Scales::kE4M3 || (scales == Scales::kE8M0 && is_bfloat16));
  }
  [[nodiscard]] constexpr bool scales_sums() const {
    return scales != Scales::kNone && !scales_weights();
  }
  /// A wider scale has a word of shared memory for every 32 of its block's depth.
  [[nodiscard]] constexpr int scale_depth() const { return scales == Scales::kE4M3 ? 16 : 32; }
  [[nodiscard]] constexpr int scale_size() const {
    return scales == Scales::kNone      ? 0
           : scales <= Scales::kE8M0    ? 1
           : scales == Scales::kFloat32 ? 4
                                        : 2;
  }
  [[nodiscard]] constexpr int scale_words() const {
    const int count = stage_depth() / scale_depth();
    return scale_size() > 1 ? count : count * scale_size() / 4 + (scales_are_ragged ? 1 : 0);
  }

  // A stage has the weights, the rows of A and the scales.
  [[nodiscard]] constexpr int row_bytes() const { return 2 * stage_depth(); }
  [[nodiscard]] constexpr int rows_at() const { return lines() * kLineBytes; }
  [[nodiscard]] constexpr int scales_at() const { return rows_at() + rows() * row_bytes(); }
  [[nodiscard]] constexpr int stage_bytes() const {
    return tile::round_up(scales_at() + 4 * scale_words() * lines(), 1024);
  }
  /// Odd rows of A have their 16-byte chunks' numbers XORed with this, against bank conflicts.
  [[nodiscard]] constexpr int odd_row_swizzle() const {
    return is_packed() && !scales_sums() ? 1 : 4;
  }

  // After the stages: a round's sums by slice, row and line, the scales' values, and the barriers.
  [[nodiscard]] constexpr int round_rows() const { return kBlockRows * round_blocks; }
  [[nodiscard]] constexpr int sum_pitch() const { return lines() + 4; }
  [[nodiscard]] constexpr int sums_at() const { return stages * stage_bytes(); }
  [[nodiscard]] constexpr int table_at() const {
    return sums_at() + 4 * kSlices * round_rows() * sum_pitch();
  }
  [[nodiscard]] constexpr int barriers_at() const { return table_at() + 4 * 256; }
  [[nodiscard]] constexpr int shared_bytes() const { return barriers_at() + 16 * kMostStages; }
};

}  // namespace treadle::narrow
