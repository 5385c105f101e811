// What the engines of quantisation know of a call. Each matrix is seen as lines of positions, which
// are its rows or its columns, and is cut into square tiles.
#pragma once

#include "quantization/recipe.h"

namespace treadle::quantization {

inline constexpr int kTileSide = 128;
inline constexpr int kThreads = 256;
inline constexpr int kMostBatchDims = 6;
/// A side of a block that covers an axis longer than a tile.
inline constexpr int kWholeSide = 1 << 30;

/// A thread of the GPU holds so many lines by so many positions.
struct PatchShape {
  int lines, length;
};
inline constexpr PatchShape kQuantizedPatch = {4, 16}, kDequantizedPatch = {8, 8};

/// Which index of the scales is tiled by 128.
enum class Swizzle { kNone, kLines, kPositions };

struct Matrices {
  void* data;
  /// In elements.
  i64 line_stride, position_stride;
  i64 batch_strides[kMostBatchDims];
  /// Whether a thread's patch can be moved in vectors.
  bool is_aligned;

  [[nodiscard]] constexpr i64 offset(i32 line, i32 position, Swizzle swizzle = {}) const {
    if (swizzle == Swizzle::kLines) return swizzled_offset(line, position, line_stride);
    if (swizzle == Swizzle::kPositions) return swizzled_offset(position, line, position_stride);
    return line * line_stride + position * position_stride;
  }
};

struct Corner {
  i32 matrix, line, position;
};

struct Tiles {
  i32 lines, length;
  i32 matrices, count;
  /// Whether one tile follows another across the lines, and not along them.
  bool go_across;
  tile::Divisor per_matrix, per_band;
  /// From the innermost.
  i32 batch_rank;
  tile::Divisor batch[kMostBatchDims];

  [[nodiscard]] constexpr Corner corner(i32 index) const {
    const i32 within = per_matrix.remainder(index);
    const i32 slow = per_band.divide(within) * kTileSide;
    const i32 fast = per_band.remainder(within) * kTileSide;
    return {per_matrix.divide(index), go_across ? fast : slow, go_across ? slow : fast};
  }

  /// The offset of one of a tensor's matrices.
  [[nodiscard]] constexpr i64 start(const Matrices& tensor, i32 matrix) const {
    i64 offset = 0;
#pragma unroll 1
    for (int axis = 0; axis < batch_rank; ++axis) {
      offset += batch[axis].remainder(matrix) * tensor.batch_strides[axis];
      matrix = batch[axis].divide(matrix);
    }
    return offset;
  }
};

/// What both directions have. The global scale's data is null if there is none.
struct Tensors {
  Tiles tiles;
  Matrices wide, values, scales, global_scale;

  [[nodiscard]] constexpr float global_scale_of(i32 matrix) const {
    if (global_scale.data == nullptr) return 1;
    return static_cast<const float*>(global_scale.data)[tiles.start(global_scale, matrix)];
  }
};

struct DequantizeParameters : Tensors {
  tile::Divisor block_lines, block_length;
};

/// Blocks larger than a tile, and a global scale that is computed, need the first two.
enum class Pass { kClear, kMeasure, kEncode };

struct QuantizeParameters : Tensors {
  Pass pass;
  float amax_floor;
  u32 hadamard_signs;
  /// Of a matrix.
  i32 line_blocks, position_blocks;
  /// The bits of the whole tensor's amax, and then of each block's if they are larger than a tile.
  u32* maxima;
  i64 maxima_count;

  [[nodiscard]] constexpr u32* maximum_of(i32 matrix, i32 line_block, i32 position_block) const {
    return maxima + 1 + (i64{matrix} * line_blocks + line_block) * position_blocks + position_block;
  }

  constexpr void store_scale(ScaleType type, i64 offset, u32 bits) const {
    if (type == ScaleType::kFloat32) {
      static_cast<float*>(scales.data)[offset] = real(bits);
    } else {
      static_cast<u8*>(scales.data)[offset] = static_cast<u8>(bits);
    }
  }

  /// One worker's share of the padding of a matrix's swizzled scales.
  constexpr void clear_padding(ScaleType type, Swizzle swizzle, i32 matrix, i64 worker,
                               i64 workers) const {
    const i64 start = tiles.start(scales, matrix);
    const bool is_by_lines = swizzle == Swizzle::kLines;
    const i32 rows = is_by_lines ? line_blocks : position_blocks;
    const i32 columns = is_by_lines ? position_blocks : line_blocks;
    const i32 padded_rows = tile::round_up(rows, 128);
    const i32 padded_columns = tile::round_up(columns, 4);
    for (i64 row = worker; columns < padded_columns && row < rows; row += workers) {
      for (i32 column = columns; column < padded_columns; ++column) {
        store_scale(type, start + swizzled_offset(row, column, padded_columns), 0);
      }
    }
    for (i64 i = worker; rows < padded_rows && i < i64{padded_columns} * 128; i += workers) {
      const i64 row = rows + i % 128;
      if (row >= padded_rows) continue;
      store_scale(type, start + swizzled_offset(row, i / 128, padded_columns), 0);
    }
  }
};

/// A thread that helps to hold a whole line has so many runs of it.
inline constexpr PatchShape kRun = {1, kQuantizedPatch.length};
inline constexpr int kRunsInThread = 4;

struct LineParameters : QuantizeParameters {
  /// The threads of a team, and the teams of a block.
  tile::Divisor lanes;
  i32 teams;
  tile::Divisor blocks_in_matrix;
};

/// The values lie along the lines.
struct DequantizeConfig {
  ScaleType scale_type;
  Swizzle swizzle;
  bool result_lies_across;
  /// Whether one scale serves all of a patch's lines, and all of its positions.
  bool lines_share, positions_share;
};

/// Blocks are at least as long along the lines as they are across, unless they cover that axis.
struct QuantizeConfig {
  Recipe recipe;
  Swizzle swizzle;
  /// Each is 1, from 16 to `kTileSide` or `kWholeSide`, and a power of two. The length is not 1.
  int block_lines, block_length;
  bool x_lies_across, values_lie_across;
  bool rotates, computes_global_scale;

  [[nodiscard]] constexpr bool spans_tiles() const {
    return block_lines > kTileSide || block_length > kTileSide;
  }
  [[nodiscard]] constexpr bool measures() const { return spans_tiles() || computes_global_scale; }
};

/// Room for each thread to show the others one float for each of its lines, and one more.
inline constexpr int kQuantizeSharedBytes = (kQuantizedPatch.lines + 1) * kThreads * 4;

}  // namespace treadle::quantization
