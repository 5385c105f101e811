// The tiles of one block, in order. The producer and the consumers each walk through them.
#pragma once

#include "matmul/parameters.h"
#include "tile/ptx/thread.cuh"

namespace treadle::matmul {

template <int kBatchDims>
struct Tile {
  i32 row, column;
  i32 depth_begin, depth_end;
  /// From the innermost.
  i32 batch[kBatchDims + 1];

  [[nodiscard]] __forceinline__ i64 start_in(const Matrix& matrix) const {
    i64 start = 0;
#pragma unroll
    for (int i = 0; i < kBatchDims; ++i) start += batch[i] * matrix.batch_strides[i];
    return start;
  }
};

template <Config kConfig>
__forceinline__ int cluster_rank() {
  return tile::block_index() % kConfig.cluster();
}

template <Config kConfig, int kBatchDims, class Visit>
__forceinline__ void for_each_tile(const Parameters& parameters, Visit visit) {
  const TileOrder& order = parameters.order;
  constexpr u32 kCluster = kConfig.cluster();
#pragma unroll 1
  for (u32 index = tile::block_index() / kCluster; index < static_cast<u32>(order.count);
       index += tile::block_count() / kCluster) {
    Tile<kBatchDims> found;
    i32 outer = order.per_matrix.divide(static_cast<i32>(index));
#pragma unroll
    for (int i = 0; i < kBatchDims; ++i) {
      found.batch[i] = order.batch[i].remainder(outer);
      outer = order.batch[i].divide(outer);
    }
    const i32 in_matrix = order.per_matrix.remainder(static_cast<i32>(index));
    const i32 band = order.per_band.divide(in_matrix);
    const i32 in_band = order.per_band.remainder(in_matrix);
    const tile::Divisor rows = band == order.last_band ? order.last_band_rows : order.band_rows;
    i32 row = band * order.band_rows.value + rows.remainder(in_band);
    i32 column = rows.divide(in_band);
    if (kConfig.share == Share::kRight) row = 2 * row + cluster_rank<kConfig>();
    if (kConfig.share == Share::kLeft) column = 2 * column + cluster_rank<kConfig>();
    found.row = row * kConfig.left().span();
    found.column = column * kConfig.right().span();

    found.depth_begin = 0;
    found.depth_end = parameters.depth;
    if constexpr (kConfig.is_split) {
      found.depth_begin = found.batch[kBatchDims - 1] * parameters.part_depth;
      found.depth_end = tile::lesser(found.depth_begin + parameters.part_depth, parameters.depth);
    }
    visit(found);
  }
}

}  // namespace treadle::matmul
