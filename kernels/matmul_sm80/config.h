// What the portable matmul kernel has compiled in, and the shared memory that follows from it.
//
// The kernel multiplies a left side by a right one. They are A and B, or B and A transposed. A line
// of a side is what gives one row or one column of the sums.
#pragma once

#include "pointwise/parameters.h"

namespace treadle::matmul_sm80 {

/// What one thread copies at a time.
inline constexpr int kChunkBytes = 16;

/// kFloat32 is multiplied without the tensor cores.
enum class Format { kFloat16, kBFloat16, kInt8, kUint8, kTf32, kFloat32, kFloat64 };

constexpr int bytes_of(Format format) {
  if (format == Format::kInt8 || format == Format::kUint8) return 1;
  if (format == Format::kFloat16 || format == Format::kBFloat16) return 2;
  return format == Format::kFloat64 ? 8 : 4;
}

/// Whether cp.async brings this input of a prologue, of which a chunk needs `bytes`.
constexpr bool is_staged(const pointwise::AccessConfig& input, int bytes) {
  const bool differs_by_row = (input.loop_mask & 2) != 0;
  return input.pattern == pointwise::Pattern::kVector && differs_by_row && bytes >= 4;
}

struct Side {
  Format format;
  /// Of a block's tile, and the warps that share them out. Both are powers of two.
  int lines, warps;
  /// The two views of a gated unit have half the lines each.
  int views;
  /// Whether the depth is contiguous, in global and in shared memory. Otherwise the lines are.
  bool along_depth;
  /// The contiguous dim may end within a chunk.
  bool is_ragged;
  /// Of each index by which its rows are gathered, or 0.
  int index_bytes;
  /// A prologue makes it, whose operands start at this one of the launch.
  bool is_computed;
  int first_operand;
  /// Of the prologue's staged inputs, for one chunk.
  int input_bytes;

  [[nodiscard]] constexpr int span() const { return lines / views; }
  [[nodiscard]] constexpr int warp_lines() const { return lines / warps; }
};

/// What is cut into groups: the lines of a side, or the depth.
enum class Grouped { kNothing, kLeft, kRight, kDepth };

struct Config {
  Side left, right;
  Grouped grouped;
  /// Indices, or a convolution's phase, give the epilogue's rows.
  bool scatters;
  /// Of each line in a stage.
  int depth_bytes;
  int stages;
  /// The outermost batch dim counts parts of the depth.
  bool is_split;
  /// The side whose lines are the epilogue's innermost loop.
  bool stores_along_left;
  /// Units of the epilogue that a thread loads before it uses the first.
  int unroll;
  /// Unless it is 0, a stage of the right side is square, and only blocks of this size along its
  /// diagonal count. The others hold zeros.
  int diagonal;

  [[nodiscard]] constexpr int threads() const { return 32 * left.warps * right.warps; }
  [[nodiscard]] constexpr int element_bytes() const { return bytes_of(left.format); }
  [[nodiscard]] constexpr int depth() const { return depth_bytes / element_bytes(); }
  [[nodiscard]] constexpr bool uses_tensor_cores() const { return left.format != Format::kFloat32; }
  [[nodiscard]] constexpr int sum_bytes() const { return tile::greater(element_bytes(), 4); }

  /// Whether a step of 16-bit elements has any use for these lines of the right side.
  [[nodiscard]] constexpr bool needs(int step, int line) const {
    const int block = tile::greater(diagonal, 16);
    return diagonal == 0 || 16 * step / block == line / block;
  }

  /// The chunks of a side that each thread brings for a stage.
  [[nodiscard]] constexpr int chunks(const Side& side) const {
    return side.views * tile::ceil_div(side.span() * depth_bytes / kChunkBytes, threads());
  }

  // A stage has each side, or else the inputs that make it. Two slots for each computed side
  // follow.
  [[nodiscard]] constexpr int bytes(const Side& side) const { return side.lines * depth_bytes; }
  [[nodiscard]] constexpr int staged_bytes(const Side& side) const {
    return side.is_computed ? chunks(side) * threads() * side.input_bytes : bytes(side);
  }
  [[nodiscard]] constexpr int slots_bytes(const Side& side) const {
    return side.is_computed ? 2 * bytes(side) : 0;
  }
  [[nodiscard]] constexpr int stage_bytes() const {
    return staged_bytes(left) + staged_bytes(right);
  }
  [[nodiscard]] constexpr int staged_at(bool is_left) const {
    return is_left ? 0 : staged_bytes(left);
  }
  [[nodiscard]] constexpr int slots_at(bool is_left) const {
    return stages * stage_bytes() + (is_left ? 0 : slots_bytes(left));
  }

  // The finished sums take the place of the stages.
  [[nodiscard]] constexpr Side inner() const { return stores_along_left ? left : right; }
  [[nodiscard]] constexpr Side outer() const { return stores_along_left ? right : left; }
  /// The padding spreads a fragment of mma.sync over all banks.
  [[nodiscard]] constexpr int sums_pitch() const {
    return inner().lines + (stores_along_left ? 4 : 8);
  }

  [[nodiscard]] constexpr int shared_bytes() const {
    return tile::greater(slots_at(false) + slots_bytes(right),
                         outer().lines * sums_pitch() * sum_bytes());
  }
};

}  // namespace treadle::matmul_sm80
