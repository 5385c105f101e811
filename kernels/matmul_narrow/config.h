// What the narrow matmul kernel has compiled in, and the layout of its shared memory.
#pragma once

#include "matmul/join.h"
#include "tile/scalars.h"
#include "tile/tile_layout.h"

namespace treadle::narrow {

enum class Weights { kE2M1, kInt4, kE4M3, kE5M2, kInt8, kUInt8 };
enum class Scales { kNone, kE4M3, kE8M0, kFloat16, kBFloat16, kFloat32 };

/// Bytes of each line of weights in a stage. A line is a column of B.
inline constexpr int kLineBytes = 128;
/// With mma.sync, the warps of a team take one slice of those bytes each.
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
  /// A line of a stage has just one, of more than a byte.
  bool scales_are_long;
  /// Of one copy: 4, or a stage's one-byte scales of a line if they are aligned to as many.
  int scale_copy_bytes;
  int products;
  /// The parts of the depth are a batch dim, or else the blocks of a cluster.
  bool is_split, is_joined;
  bool is_grouped, gathers, scatters;
  bool reads_once;
  /// Only if it `may_use_wgmma`. Then each warp has one tile, and the whole depth of a stage.
  bool uses_wgmma;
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
  [[nodiscard]] constexpr int warp_tiles() const {
    return uses_wgmma ? 1 : tile::ceil_div(products * tiles, teams);
  }
  /// Addends of each sum when the products end.
  [[nodiscard]] constexpr int addends() const { return uses_wgmma ? 1 : kSlices; }
  [[nodiscard]] constexpr int consumer_threads() const { return teams * kTeamThreads; }
  [[nodiscard]] constexpr int threads() const {
    return kLoaderThreads * (uses_wgmma ? 2 : 1) + consumer_threads();
  }
  [[nodiscard]] constexpr bool moves_registers() const {
    return teams > (uses_wgmma && !scales_sums() ? 2 : 1);
  }
  [[nodiscard]] constexpr int consumer_registers() const {
    if (!moves_registers()) return tile::lesser(65536 / threads() / 8 * 8, 255);
    if (uses_wgmma) return teams > 2 ? 120 : 192;
    if (teams > 2) return gathers ? 144 : 152;
    return gathers ? 216 : scale_words() * lines() <= 4 * kLoaderThreads ? 232 : 224;
  }
  /// After a consumer's sums, weights, scales, elements of A and addresses.
  [[nodiscard]] constexpr int spare_registers() const {
    const int scaling = !scales_sums() ? 0 : scale_size() == 2 ? 44 : 28;
    const int operands = uses_wgmma ? 36 + (scales_sums() ? 4 * row_blocks : 0)
                                    : 6 * warp_tiles() + 4 * row_blocks + scaling;
    const int others =
        40 + (is_grouped ? 16 : 0) + (folds_bias() ? 2 * warp_tiles() + 4 * row_blocks : 0);
    return tile::lesser(consumer_registers(), 224) - 4 * row_blocks * warp_tiles() - operands -
           others;
  }

  /// Whether every weight times every scale is exact in 16 bits. If not, sums are scaled.
  [[nodiscard]] constexpr bool scales_weights() const {
    return weights == Weights::kE2M1 &&
           (scales == Scales::kE4M3 || (scales == Scales::kE8M0 && is_bfloat16));
  }
  /// Whether E8M0 scales up to 2, as weights have, also undo the bias of widened FP4.
  [[nodiscard]] constexpr bool folds_bias() const {
    return scales == Scales::kE8M0 && scales_weights() && !uses_wgmma;
  }
  [[nodiscard]] constexpr bool scales_sums() const {
    return scales != Scales::kNone && !scales_weights();
  }
  /// wgmma's sums can be scaled only between stages.
  [[nodiscard]] constexpr bool may_use_wgmma() const {
    return scales_weights() || (!is_packed() && (scales == Scales::kNone || scales_are_long));
  }
  /// A wider scale has a word of shared memory for every 32 of its block's depth, unless it is
  /// long.
  [[nodiscard]] constexpr int scale_depth() const {
    return scales_are_long ? stage_depth() : scales == Scales::kE4M3 ? 16 : 32;
  }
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

  // A stage has the weights, the rows of A as a tile of tile_layout.h, and the scales.
  [[nodiscard]] constexpr int row_bytes() const { return 2 * stage_depth(); }
  [[nodiscard]] constexpr int panels() const { return stage_depth() / tile::kPanelColumns; }
  [[nodiscard]] constexpr int panel_bytes() const { return rows() * tile::kPanelRowBytes; }
  [[nodiscard]] constexpr int rows_at() const { return lines() * kLineBytes; }
  [[nodiscard]] constexpr int scales_at() const { return rows_at() + rows() * row_bytes(); }
  [[nodiscard]] constexpr int stage_bytes() const {
    return tile::round_up(scales_at() + 4 * scale_words() * lines(), 1024);
  }
  /// Whether the lanes of a quad read neighbouring chunks of a row of A, and not every other one.
  [[nodiscard]] constexpr bool reads_whole_runs() const {
    return !uses_wgmma && (!is_packed() || scales_sums());
  }

  // After the stages: a round's sums by addend, row and line, the scales' values, and the barriers.
  [[nodiscard]] constexpr int round_rows() const { return kBlockRows * round_blocks; }
  [[nodiscard]] constexpr int sum_pitch() const { return lines() + (reads_whole_runs() ? 8 : 4); }
  [[nodiscard]] constexpr int sums_at() const { return stages * stage_bytes(); }
  [[nodiscard]] constexpr int table_at() const {
    return sums_at() + 4 * addends() * round_rows() * sum_pitch();
  }
  [[nodiscard]] constexpr int barriers_at() const { return table_at() + 4 * 256; }
  [[nodiscard]] constexpr int join_at() const { return barriers_at() + 32 * kMostStages; }
  [[nodiscard]] constexpr int shared_bytes() const {
    return join_at() + (is_joined ? join().barrier_bytes() : 0);
  }
  /// The first block runs the whole epilogue.
  [[nodiscard]] constexpr matmul::Join join() const {
    return {teams * kSlices, teams * kSlices, 4 * warp_tiles() * row_blocks};
  }
};

}  // namespace treadle::narrow
