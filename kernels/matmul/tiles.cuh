// Which part of the result a tile is, from its number.
#pragma once

#include "matmul/parameters.h"
#include "tile/ptx/thread.cuh"

namespace treadle::matmul {

template <int kBatchDims>
struct Tile {
  i32 row, column;
  /// Of the matrix, or of the group.
  i32 row_end, column_end;
  i32 depth_begin, depth_end;
  /// From the innermost.
  i32 batch[kBatchDims + 1];

  [[nodiscard]] __forceinline__ i64 start_in(const i64* batch_strides) const {
    i64 start = 0;
#pragma unroll
    for (int i = 0; i < kBatchDims; ++i) start += batch[i] * batch_strides[i];
    return start;
  }
  __forceinline__ void take_part(const Parameters& p, i32 part) {
    depth_begin = part * p.part_depth;
    depth_end = tile::lesser(depth_begin + p.part_depth, p.depth);
  }
  /// An empty depth has one stage, of zeros.
  [[nodiscard]] __forceinline__ int stages() const {
    return tile::greater<int>(tile::ceil_div<u32>(depth_end - depth_begin, kDepth), 1);
  }
};

template <Config kConfig>
__forceinline__ int cluster_rank() {
  return tile::block_index() & (kConfig.cluster() - 1);
}

/// The tile at this block's place in the cluster's, which starts at `row` and `column`.
template <Config kConfig, int kBatchDims>
__forceinline__ Tile<kBatchDims> tile_at(const Parameters& p, i32 row, i32 column) {
  const int rank = cluster_rank<kConfig>();
  row += rank / kConfig.left().sharers * kConfig.left().span();
  column += rank % kConfig.left().sharers * kConfig.right().span();
  return {row, column, p.rows, p.columns, 0, p.depth, {}};
}

template <Config kConfig, int kBatchDims>
__forceinline__ Tile<kBatchDims> tile_in_matrix(const Parameters& p, i32 index) {
  const TileOrder& order = p.order;
  const i32 band = order.per_band.divide(index);
  const i32 in_band = order.per_band.remainder(index);
  const tile::Divisor rows = band == order.last_band ? order.last_band_rows : order.band_rows;
  return tile_at<kConfig, kBatchDims>(
      p, (band * order.band_rows.value + rows.remainder(in_band)) * kConfig.cluster_rows(),
      rows.divide(in_band) * kConfig.cluster_columns());
}

template <Config kConfig, int kBatchDims>
__forceinline__ Tile<kBatchDims> numbered_tile(const Parameters& p, i32 index) {
  const TileOrder& order = p.order;
  auto found = tile_in_matrix<kConfig, kBatchDims>(p, order.per_matrix.remainder(index));
  i32 outer = order.per_matrix.divide(index);
#pragma unroll
  for (int i = 0; i < kBatchDims; ++i) {
    found.batch[i] = order.batch[i].remainder(outer);
    outer = order.batch[i].divide(outer);
  }
  if constexpr (kConfig.has_phases()) found.depth_end = walk_of(p).stages(found.batch[1]) * kDepth;
  if constexpr (kConfig.is_split) found.take_part(p, found.batch[kBatchDims - 1]);
  return found;
}

/// The row of the result that a tile's row is scattered to, or -1. `batch` is the tile's.
template <Config kConfig, class Index>
__forceinline__ i32 scattered_row(const Parameters& p, i32 row, const Index* batch) {
  if constexpr (kConfig.has_phases()) {
    return walk_of(p).template pixel_of<kConfig.window_rank>(row, static_cast<i32>(batch[1]));
  } else {
    return p.scatter[row];
  }
}

}  // namespace treadle::matmul
