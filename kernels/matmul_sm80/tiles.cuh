// The part of the product that a block computes.
#pragma once

#include "matmul_sm80/parameters.h"
#include "tile/ptx/thread.cuh"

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
};

/// Piece `index` of `total`, cut into pieces of `size`.
__forceinline__ Range piece(u32 index, i32 size, i32 total) {
  const i32 first = static_cast<i32>(index) * size;
  return {first, tile::lesser(size, total - first)};
}

template <Config kConfig, int kBatchDims>
__forceinline__ Tile<kBatchDims> own_tile(const Parameters& p) {
  Tile<kBatchDims> found;
  u32 index = tile::block_index();
  if constexpr (kBatchDims > 0) {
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
  found.left = piece(band_first + in_band % band_tiles, kConfig.left.span(), p.left.lines);
  found.right = piece(in_band / band_tiles, kConfig.right.span(), p.right.lines);
  found.depth = {0, p.depth};
  if constexpr (kConfig.is_split) {
    found.depth = piece(found.batch[kBatchDims - 1], p.part_depth, p.depth);
  }
  return found;
}

}  // namespace treadle::matmul_sm80
