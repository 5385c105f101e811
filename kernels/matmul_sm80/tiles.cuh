// The part of the product that a block computes.
#pragma once

#include "matmul_sm80/parameters.h"
#include "pointwise/position.cuh"

namespace treadle::matmul_sm80 {

struct Range {
  i32 first, count;
};

template <int kBatchDims>
struct Tile {
  Range left, right, depth;
  /// From the innermost.
  i32 batch[kBatchDims + 1];

  [[nodiscard]] __forceinline__ const u8* start_of(const Matrix& matrix) const {
    const u8* start = matrix.address;
#pragma unroll
    for (int i = 0; i < kBatchDims; ++i) start += batch[i] * matrix.batch_strides[i];
    return start;
  }

  /// For a Program whose innermost loops are these two, and the next the batch dims.
  template <class Program>
  [[nodiscard]] __forceinline__ auto place(i32 row, i32 column) const {
    pointwise::Position<Program::kConfig> found = {};
    found.at[0] = column;
    found.at[1] = row;
#pragma unroll
    for (int i = 0; i < kBatchDims; ++i) found.at[2 + i] = batch[i];
    return found;
  }
};

/// Piece `index` of `total`, cut into pieces of `size`.
__forceinline__ Range piece(u32 index, i32 size, i32 total) {
  const i32 first = static_cast<i32>(index) * size;
  return {first, tile::lesser(size, total - first)};
}

/// It has no lines if the groups need fewer blocks than were launched.
template <Config kConfig, int kBatchDims>
__forceinline__ Tile<kBatchDims> own_tile(const Parameters& p) {
  constexpr bool kGroupsLines =
      kConfig.grouped == Grouped::kLeft || kConfig.grouped == Grouped::kRight;
  Tile<kBatchDims> found;
  u32 index = tile::block_index();
  if constexpr (kBatchDims > 0 && !kGroupsLines) {
    u32 outer = index / (p.left.tiles * p.right.tiles);
    index -= outer * p.left.tiles * p.right.tiles;
#pragma unroll
    for (int i = 0; i < kBatchDims; ++i) {
      found.batch[i] = static_cast<i32>(i + 1 < kBatchDims ? outer % p.batch[i] : outer);
      outer /= p.batch[i];
    }
  }
  const u32 band_first = index / (p.band_tiles * p.right.tiles) * p.band_tiles;
  const u32 in_band = index - band_first * p.right.tiles;
  const u32 band_tiles = tile::lesser(p.band_tiles, p.left.tiles - band_first);
  const u32 left = band_first + in_band % band_tiles;
  const u32 right = in_band / band_tiles;
  found.left = piece(left, kConfig.left.span(), p.left.lines);
  found.right = piece(right, kConfig.right.span(), p.right.lines);
  found.depth = {0, p.depth};
  if constexpr (kConfig.is_split) {
    found.depth = piece(found.batch[kBatchDims - 1], p.part_depth, p.depth);
  } else if constexpr (kConfig.grouped == Grouped::kDepth) {
    const matmul::GroupRun run = p.groups->runs()[found.batch[0]];
    found.depth = {run.begin, run.end - run.begin};
  } else if constexpr (kGroupsLines) {
    constexpr bool kIsLeft = kConfig.grouped == Grouped::kLeft;
    const i32 number = static_cast<i32>(kIsLeft ? left : right);
    const matmul::GroupRun run = p.groups->runs()[number];
    const i32 count = number < p.groups->count ? run.end - run.begin : 0;
    constexpr i32 kSpan = kIsLeft ? kConfig.left.span() : kConfig.right.span();
    (kIsLeft ? found.left : found.right) = Range{run.begin, tile::lesser(count, kSpan)};
    found.batch[0] = run.batch;
  }
  return found;
}

}  // namespace treadle::matmul_sm80
