// The work of one block, in order. The loaders and the consumers each walk through it.
#pragma once

#include "matmul_narrow/parameters.h"
#include "tile/pipeline.cuh"

namespace treadle::narrow {

template <int kBatchDims>
struct Item {
  i32 row, row_end, column;
  i32 depth_begin, depth_end;
  /// From the innermost.
  i32 batch[kBatchDims + 1];

  [[nodiscard]] __forceinline__ i64 start_in(const BatchStrides& strides) const {
    i64 start = 0;
#pragma unroll
    for (int i = 0; i < kBatchDims; ++i) start += batch[i] * strides.values[i];
    return start;
  }
};

template <class T>
__forceinline__ T& shared_at(int offset) {
  return *reinterpret_cast<T*>(tile::shared_memory() + offset);
}

/// Where a stage has eight elements of a row of A.
template <Config kConfig>
__forceinline__ u32 row_chunk_at(u32 row, u32 chunk) {
  return kConfig.rows_at() + chunk / 8 * kConfig.panel_bytes() + row * tile::kPanelRowBytes +
         16 * (chunk % 8 ^ row % 8);
}

template <Config kConfig>
__forceinline__ tile::Ring<kConfig.stages> ring() {
  return {tile::shared_address(tile::shared_memory()) + kConfig.barriers_at()};
}

/// Signals that a stage's rows of A are in the order of the weights. It has no empty barriers.
template <Config kConfig>
__forceinline__ tile::Ring<kConfig.stages> reordered() {
  return ring<kConfig>()[1];
}

template <Config kConfig, int kBatchDims, class Visit>
requires(kConfig.is_grouped) __forceinline__ void for_each_item(const Parameters& p, Visit visit) {
  // Runs are read an item ahead. The table has room for one at every index below `p.items`.
  const auto run_at = [&p](i32 index) {
    return p.table->runs()[p.column_items.divide(tile::lesser(index, p.items - 1))];
  };
  matmul::GroupRun next = run_at(tile::block_index());
  const i32 items = p.table->count * p.column_items.value;
#pragma unroll 1
  for (i32 index = tile::block_index(); index < items; index += tile::block_count()) {
    const matmul::GroupRun run = next;
    next = run_at(index + tile::block_count());
    visit(Item<kBatchDims>{.row = run.begin,
                           .row_end = run.end,
                           .column = p.column_items.remainder(index) * kConfig.columns(),
                           .depth_begin = 0,
                           .depth_end = p.depth,
                           .batch = {run.batch}});
  }
}

template <Config kConfig, int kBatchDims, class Visit>
requires(!kConfig.is_grouped) __forceinline__ void for_each_item(const Parameters& p, Visit visit) {
#pragma unroll 1
  for (i32 index = tile::block_index(); index < p.items; index += tile::block_count()) {
    Item<kBatchDims> item;
    i32 outer = kConfig.is_joined ? p.parts.divide(index) : index;
    item.row = p.row_items.remainder(outer) * kConfig.rows();
    item.row_end = p.rows;
    outer = p.row_items.divide(outer);
    item.column = p.column_items.remainder(outer) * kConfig.columns();
    outer = p.column_items.divide(outer);
#pragma unroll
    for (int i = 0; i < kBatchDims; ++i) {
      item.batch[i] = p.batch[i].remainder(outer);
      outer = p.batch[i].divide(outer);
    }
    item.depth_begin = 0;
    item.depth_end = p.depth;
    if constexpr (kConfig.is_split || kConfig.is_joined) {
      const i32 part = kConfig.is_joined ? p.parts.remainder(index) : item.batch[kBatchDims - 1];
      item.depth_begin = part * p.part_depth;
      item.depth_end = tile::lesser(item.depth_begin + p.part_depth, p.depth);
    }
    visit(item);
    if constexpr (kConfig.is_joined) break;
  }
}

}  // namespace treadle::narrow
