// Rows from anywhere in global memory, into the swizzled panels that wgmma reads.
#pragma once

#include "attention/softmax.cuh"
#include "pointwise/pack.cuh"
#include "selection/parameters.h"
#include "tile/ptx/copy.cuh"
#include "tile/tile.cuh"

namespace treadle::selection {

using attention::kLog2E;
using attention::minus_infinity;
using pointwise::Pack;
using tile::u8;

/// Eight threads copy a row, so a warpgroup copies so many at once.
inline constexpr int kRowsAtOnce = kWarpgroupThreads / 8;

/// The first row that this thread copies.
__forceinline__ int copied_row() { return tile::thread_index() % kWarpgroupThreads / 8; }

/// A warpgroup starts the copies of `kPanels` panels. `row_of(pass)` gives row `copied_row() + pass
/// * kRowsAtOnce`, or null for zeros. What lies past `row_bytes` is zero too.
template <int kRows, int kPanels, class RowOf>
__forceinline__ void copy_rows(u32 tile, int row_bytes, const RowOf& row_of) {
  const int unit = tile::thread_index() % 8;
  const u32 first = tile + copied_row() * tile::kPanelRowBytes + (unit ^ copied_row() % 8) * 16;
#pragma unroll
  for (int pass = 0; pass * kRowsAtOnce < kRows; ++pass) {
    if ((pass + 1) * kRowsAtOnce > kRows && pass * kRowsAtOnce + copied_row() >= kRows) break;
    const void* const row = row_of(pass);
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      const int byte = panel * tile::kPanelRowBytes + unit * 16;
      tile::copy_async_or_zeros(first + (panel * kRows + pass * kRowsAtOnce) * tile::kPanelRowBytes,
                                static_cast<const u8*>(row) + byte,
                                row != nullptr && byte < row_bytes);
    }
  }
}

/// `row_of(row)` gives each row of a tile.
template <class Element, int kColumns, class RowOf>
__forceinline__ void copy_tile(tile::SharedTile<Element, kTileRows, kColumns> to,
                               const RowOf& row_of) {
  copy_rows<kTileRows, tile::panel_count(kColumns)>(to.address, 2 * kColumns, [&](int pass) {
    return row_of(copied_row() + pass * kRowsAtOnce);
  });
}

/// Returns once all but the newest `kPending` groups of the block's copies can be read by wgmma.
template <int kPending = 0>
__forceinline__ void await_copies() {
  tile::copy_wait<kPending>();
  tile::fence_async_shared();
  tile::sync_block();
}

/// Runs the products that `issue` starts, on these registers, to their end.
template <class Issue, class... Tiles>
__forceinline__ void multiply(const Issue& issue, Tiles&... tiles) {
  (tile::pin(tiles), ...);
  tile::wgmma_fence();
  issue();
  tile::wgmma_commit();
  tile::wgmma_wait<0>();
  (tile::pin(tiles), ...);
}

/// The row, among a warpgroup's 64, of a thread's first or second half of an accumulator.
__forceinline__ int held_row(int half) {
  const int thread = tile::thread_index() % kWarpgroupThreads;
  return thread / 32 * 16 + thread % 32 / 4 + 8 * half;
}
__forceinline__ int held_column() { return tile::thread_index() % 4 * 2; }

template <class Stored>
__forceinline__ float value_in(const Strided& tensor, i32 batch, i32 row, i32 head) {
  return tensor.at<Pack<Stored, 1>>(batch, row, head)->value(0);
}

__forceinline__ i64 grid_thread() {
  return i64{tile::block_index()} * kPlainThreads + tile::thread_index();
}

}  // namespace treadle::selection
