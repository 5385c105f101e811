// What is compiled into the Hopper matmul kernel, and the shared memory that follows from it.
//
// The kernel's left operand gives the rows of a tile, and its right one the columns. They are A and
// B, unless `swapped`: a tile has at least 64 rows but as few as 16 columns, so a small M goes
// there.
#pragma once

#include "matmul/join.h"
#include "quantization/recipe.h"
#include "tile/tile_layout.h"

namespace treadle::matmul {

/// Of a stage. Depths and strides count 16 bits, whatever the type.
inline constexpr int kDepth = 64;
/// A warp's buffers for results on their way to TMA, of 16 rows by one panel. Where the result is
/// transposed, a warpgroup joins its four. A single output may have more than this.
inline constexpr int kOutputBuffers = 2;
inline constexpr int kOutputBufferBytes = 16 * tile::kPanelRowBytes;

/// Outputs of the epilogue that may leave through those buffers.
inline constexpr int kMostStaged = 3;
/// The threads that bring gathered rows and scales.
inline constexpr int kCopiers = 64;

/// What the groups divide: the rows of A, or the depth.
enum class Grouping : int { kNone, kRows, kDepth };

/// Which operand is a convolution's windows on an image. See windows.h.
enum class Windows : int {
  kNone,
  /// A has a row for each window.
  kRows,
  /// B has one, so the windows are the depth.
  kDepth,
};

/// The operands that the blocks of a cluster share. The last three have four blocks.
enum class Share : int { kNothing, kLeft, kRight, kBoth, kLeftByFour, kRightByFour };

/// One operand's part of a stage: `slabs` runs of `lines` rows or columns of the tile.
struct Side {
  int slabs, lines;
  /// Whether the depth is what is contiguous in memory.
  bool along_depth;
  /// Blocks of the cluster that have the same lines, and how far apart their ranks are.
  int sharers, sharer_step;
  /// Each slab is from its own view of the operand.
  bool is_paired;
  /// Its rows in memory are found by an index, so the copiers bring it and not TMA.
  bool is_gathered;
  /// Neighbouring lines that share one of a stage's scales; 0 if it has none.
  int scale_run;
  /// Of TMA's box, and so of the swizzle.
  int row_bytes = tile::kPanelRowBytes;

  [[nodiscard]] constexpr int slab_bytes() const {
    return along_depth ? tile::tile_bytes(lines, kDepth)
                       : tile::panel_count(lines) * kDepth * row_bytes;
  }
  [[nodiscard]] constexpr int bytes() const { return slabs * slab_bytes(); }
  [[nodiscard]] constexpr int scales() const {
    return scale_run == 0 ? 0 : slabs * lines / scale_run;
  }
  /// Each block that shares a slab fetches one box of it for all.
  [[nodiscard]] constexpr int box_rows() const { return (along_depth ? lines : kDepth) / sharers; }
  /// Rows or columns of the result in a tile.
  [[nodiscard]] constexpr int span() const { return is_paired ? lines : slabs * lines; }
};

enum class Format : int { kFloat16, kBFloat16, kE4M3, kE5M2, kInt8, kUInt8, kTf32 };

/// Of one of the epilogue's outputs.
struct Quantization {
  /// Columns that share a scale; 0 if nothing is quantised.
  int block;
  int slot;
  quantization::Recipe recipe;
  bool is_swizzled;
};

struct Config {
  /// They differ only if they have 8 bits.
  Format left_format, right_format;
  bool swapped;
  bool left_along_depth, right_along_depth;
  /// Views of B.
  int products;
  /// The outermost batch dim counts parts of the depth.
  bool is_split;
  /// Instead, the blocks of a cluster have those parts, and add them up.
  bool is_joined;
  Grouping grouping;
  bool left_is_gathered, right_is_gathered, scatters;
  /// Gathered rows may end within 16 bytes.
  bool cuts_chunks;
  /// The right operand has its 16 or 32 lines side by side, in rows of just as many.
  bool has_short_rows;
  /// See `Side::scale_run`. The left one is 0 or 1.
  int left_scale_run, right_scale_run;
  Windows windows;
  /// Spatial dims of the image.
  int window_rank;

  /// Warpgroups, the blocks of 64 rows that each has, and the columns of those.
  int consumers, row_blocks, columns;
  /// Two consumers have a tile each, so one multiplies while the other writes.
  bool takes_turns;
  int stages;
  Share share;

  /// How many of the epilogue's outputs leave through the buffers, and which.
  int staged;
  int staged_slots[kMostStaged];
  int buffers;
  /// Of the tile, by the outputs that are reductions.
  bool folds_rows, folds_columns;
  Quantization quantization;
  /// Columns for which the epilogue's inputs are loaded together.
  int load_run;
  /// A bit for each 16-bit input that is loaded 16 bytes at a time, a run ahead, and dealt to its
  /// lanes. Pairs of columns would take four times the passes through L1, which wgmma shares.
  int wide_inputs;

  [[nodiscard]] constexpr bool is_plain() const {
    return windows == Windows::kNone && grouping == Grouping::kNone;
  }
  [[nodiscard]] constexpr int consumers_of_tile() const { return takes_turns ? 1 : consumers; }
  [[nodiscard]] constexpr int sharers(Share by_two, Share by_four) const {
    return share == by_four ? 4 : share == by_two || share == Share::kBoth ? 2 : 1;
  }
  [[nodiscard]] constexpr Side left() const {
    return {row_blocks,
            64 * consumers_of_tile(),
            left_along_depth,
            sharers(Share::kLeft, Share::kLeftByFour),
            1,
            swapped && products > 1,
            left_is_gathered,
            left_scale_run};
  }
  [[nodiscard]] constexpr Side right() const {
    const int slabs = swapped ? 1 : products;
    return {slabs,
            columns / slabs,
            right_along_depth,
            sharers(Share::kRight, Share::kRightByFour),
            left().sharers,
            slabs > 1,
            right_is_gathered,
            right_scale_run,
            has_short_rows ? 2 * columns : tile::kPanelRowBytes};
  }
  [[nodiscard]] constexpr bool left_is_image() const {
    return (windows == Windows::kRows) != swapped;
  }
  [[nodiscard]] constexpr Side image() const { return left_is_image() ? left() : right(); }
  /// Windows in one of TMA's boxes.
  [[nodiscard]] constexpr int box_pixels() const {
    return image().box_rows() * (windows == Windows::kRows ? image().slabs : 1);
  }
  /// The second batch dim counts the phases of a strided data gradient.
  [[nodiscard]] constexpr bool has_phases() const { return windows != Windows::kNone && scatters; }
  /// Blocks that share an operand.
  [[nodiscard]] constexpr int cluster() const { return left().sharers * right().sharers; }
  /// Those among them that fill one block's stages.
  [[nodiscard]] constexpr int fillers() const { return left().sharers + right().sharers - 1; }
  [[nodiscard]] constexpr int cluster_rows() const { return left().span() * right().sharers; }
  [[nodiscard]] constexpr int cluster_columns() const { return right().span() * left().sharers; }
  [[nodiscard]] constexpr bool is_float8() const {
    return left_format == Format::kE4M3 || left_format == Format::kE5M2;
  }
  [[nodiscard]] constexpr bool is_integer() const {
    return left_format == Format::kInt8 || left_format == Format::kUInt8;
  }
  /// FP8 is multiplied so many columns at a time, into registers of its own.
  [[nodiscard]] constexpr int float8_columns() const {
    return columns > 128 ? columns / 2 : columns;
  }
  /// A consumer's, beside its sums.
  [[nodiscard]] constexpr int spare_registers() const {
    return (consumers == 3 ? 160 : 232) - row_blocks * columns / 2;
  }
  /// What is left of those while a panel waits for a buffer.
  [[nodiscard]] constexpr int epilogue_registers() const {
    return spare_registers() - (staged > kOutputBuffers ? 16 : 0);
  }
  [[nodiscard]] constexpr int threads() const { return 128 * (consumers + 1); }

  /// Among the staged outputs, or -1.
  [[nodiscard]] constexpr int staged_place(int slot) const {
    for (int i = 0; i < staged; ++i) {
      if (staged_slots[i] == slot) return i;
    }
    return -1;
  }
  [[nodiscard]] constexpr bool has_copiers() const {
    return left_is_gathered || right_is_gathered || scale_bytes() > 0;
  }
  /// Tiles that the scheduler may have handed out and the block not finished.
  [[nodiscard]] constexpr int tickets() const { return takes_turns ? 3 : 2; }

  [[nodiscard]] constexpr Join join() const {
    return {4 * consumers, swapped && staged > 0 ? 4 : 1, row_blocks * columns / 2};
  }

  [[nodiscard]] constexpr int stage_bytes() const { return left().bytes() + right().bytes(); }
  [[nodiscard]] constexpr int scale_bytes() const {
    return tile::round_up(4 * (left().scales() + right().scales()), 16);
  }
  [[nodiscard]] constexpr int output_at() const { return stages * stage_bytes(); }
  [[nodiscard]] constexpr int scales_at() const {
    return output_at() + (staged == 0 ? 0 : 4 * consumers * buffers * kOutputBufferBytes);
  }
  [[nodiscard]] constexpr int ring_at() const { return scales_at() + stages * scale_bytes(); }
  [[nodiscard]] constexpr int tickets_at() const { return ring_at() + 16 * stages; }
  [[nodiscard]] constexpr int join_at() const { return tickets_at() + 32 * tickets(); }
  [[nodiscard]] constexpr int shared_bytes() const {
    return join_at() + (is_joined ? join().barrier_bytes() : 0);
  }
};

}  // namespace treadle::matmul
