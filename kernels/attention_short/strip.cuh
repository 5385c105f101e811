// Sixteen rows in shared memory, which one warp copies in and any warp multiplies with.
#pragma once

#include "attention_short/parameters.h"
#include "attention_sm80/copies.cuh"
#include "attention_sm80/products.cuh"

namespace treadle::attention {

template <class Element, int kSize>
using Strip = RowTile<Element, kStripRows, kSize>;

__forceinline__ u32 shared_at(int offset) {
  return tile::shared_address(tile::shared_memory()) + offset;
}

/// Shows the compiler that a value from memory is the same in all lanes, so branches on it are too.
__forceinline__ int uniform(int value) { return tile::shuffle(value, 0); }

/// A warp starts the copies of `kSize` elements from each `row_at(r)`. The padding becomes zeros,
/// and so do the rows from `real_rows` on, whose addresses are not read.
template <int kSize, class Tile, class RowAt>
__forceinline__ void copy_strip(Tile to, int real_rows, RowAt row_at) {
  constexpr int kChunks = kSize / 8;
  constexpr int kPaddedChunks = tile::round_up(kChunks, 2);
  constexpr int kRowLanes = kPaddedChunks <= 4 ? 4 : 8;
  const u32 lane = tile::lane_index();
  const int own_chunk = static_cast<int>(lane % kRowLanes);
#pragma unroll
  for (int ahead = 0; ahead < kStripRows; ahead += 32 / kRowLanes) {
    const int row = ahead + static_cast<int>(lane / kRowLanes);
    const auto* const from = row_at(row) + 8 * own_chunk;
    const u32 place = to.chunk(row, 8 * own_chunk);
#pragma unroll
    for (int chunk = 0; chunk < kPaddedChunks; chunk += kRowLanes) {
      const bool is_whole = chunk + kRowLanes <= kChunks;
      if (!is_whole && chunk + own_chunk >= kPaddedChunks) break;
      tile::copy_async_or_zeros(place + chunk / 8 * to.kPanelBytes, from + 8 * chunk,
                                row < real_rows && (is_whole || chunk + own_chunk < kChunks));
    }
  }
}

/// The same for the rows of one head from `first_row`, of which those before `end_row` are real.
template <int kSize, class Element, int kColumns>
__forceinline__ void copy_strip(tile::SharedTile<Element, kStripRows, kColumns> to,
                                const void* data, i64 start, const RowLayout& layout, int head,
                                int first_row, int end_row) {
  const Element* const first =
      static_cast<const Element*>(data) + start + layout.offset(head, first_row);
  const auto stride = static_cast<u32>(layout.row_stride);
  copy_strip<kSize>(to, end_row - first_row,
                    [&](int row) { return first + u64{stride} * static_cast<u32>(row); });
}

/// A warp's rows times the transpose of a strip.
template <class Left, class Tile>
__forceinline__ tile::Accumulator<kStripRows> dot_products(const Left& left, Tile right) {
  tile::Accumulator<kStripRows> products[1] = {};
  add_dot_products(products, left, right);
  return products[0];
}

}  // namespace treadle::attention
