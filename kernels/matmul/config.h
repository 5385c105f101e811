// What is compiled into the Hopper matmul kernel, and the shared memory that follows from it.
//
// The kernel's left operand gives the rows of a tile, and its right one the columns. They are A and
// B, unless `swapped`: a tile has at least 64 rows but as few as 16 columns, so a small M goes
// there.
#pragma once

#include "tile/tile_layout.h"

namespace treadle::matmul {

/// Of a stage. Depths and strides count 16 bits, so FP8 goes in pairs.
inline constexpr int kDepth = 64;
/// A warp's buffers for results on their way to TMA, of 16 rows by one panel. Where the result is
/// transposed, a warpgroup joins its four.
inline constexpr int kOutputBuffers = 2;
inline constexpr int kOutputBufferBytes = 16 * tile::kPanelRowBytes;

/// The operand that the two blocks of a cluster share.
enum class Share : int { kNothing, kLeft, kRight };

/// One operand's part of a stage: `slabs` runs of `lines` rows or columns of the tile.
struct Side {
  int slabs, lines;
  /// Whether the depth is what is contiguous in memory.
  bool along_depth;
  bool is_shared;
  /// Each slab is from its own view of the operand.
  bool is_paired;

  [[nodiscard]] constexpr int slab_bytes() const {
    return along_depth ? tile::tile_bytes(lines, kDepth) : tile::tile_bytes(kDepth, lines);
  }
  [[nodiscard]] constexpr int bytes() const { return slabs * slab_bytes(); }
  /// Each block of a cluster fetches half the box for both.
  [[nodiscard]] constexpr int box_rows() const {
    return (along_depth ? lines : kDepth) / (is_shared ? 2 : 1);
  }
  /// Rows or columns of the result in a tile.
  [[nodiscard]] constexpr int span() const { return is_paired ? lines : slabs * lines; }
};

enum class Format : int { kFloat16, kBFloat16, kE4M3, kE5M2 };

struct Config {
  /// They differ only in FP8.
  Format left_format, right_format;
  bool swapped;
  bool left_along_depth, right_along_depth;
  /// Views of B.
  int products;
  /// The outermost batch dim counts parts of the depth.
  bool is_split;

  /// Warpgroups, the blocks of 64 rows that each has, and the columns of those.
  int consumers, row_blocks, columns;
  int stages;
  Share share;
  /// No other tile reads the same part of that operand, so L2 need not keep it.
  bool left_reads_once, right_reads_once;

  /// The epilogue's output that leaves by TMA, or -1.
  int staged_slot;
  bool staged_is_bfloat16;
  /// Columns for which the epilogue's inputs are loaded together.
  int load_run;

  [[nodiscard]] constexpr Side left() const {
    return {row_blocks, 64 * consumers, left_along_depth, share == Share::kLeft,
            swapped && products > 1};
  }
  [[nodiscard]] constexpr Side right() const {
    const int slabs = swapped ? 1 : products;
    return {slabs, columns / slabs, right_along_depth, share == Share::kRight, slabs > 1};
  }
  [[nodiscard]] constexpr int cluster() const { return share == Share::kNothing ? 1 : 2; }
  [[nodiscard]] constexpr bool is_float8() const { return left_format >= Format::kE4M3; }
  /// FP8 is multiplied so many columns at a time, into registers of its own.
  [[nodiscard]] constexpr int float8_columns() const {
    return columns > 128 ? columns / 2 : columns;
  }
  /// A consumer's, beside its sums.
  [[nodiscard]] constexpr int spare_registers() const {
    return (consumers == 3 ? 160 : 232) - row_blocks * columns / 2;
  }
  [[nodiscard]] constexpr int threads() const { return 128 * (consumers + 1); }

  [[nodiscard]] constexpr int stage_bytes() const { return left().bytes() + right().bytes(); }
  [[nodiscard]] constexpr int output_at() const { return stages * stage_bytes(); }
  [[nodiscard]] constexpr int ring_at() const {
    const int buffers = staged_slot < 0 ? 0 : 4 * consumers * kOutputBuffers;
    return output_at() + buffers * kOutputBufferBytes;
  }
  [[nodiscard]] constexpr int shared_bytes() const { return ring_at() + 16 * stages; }
};

}  // namespace treadle::matmul
