// A whole block brings rows from global memory into a swizzled tile, by cp.async.
#pragma once

#include "tile/ptx/copy.cuh"
#include "tile/tile.cuh"

namespace treadle::attention {

/// Rows of `kSize` elements, padded to the 32 bytes that one product sums over. A tile counts its
/// columns in 16 bits, so a float takes two.
template <class Element, int kRows, int kSize>
using RowTile =
    tile::SharedTile<Element, kRows, tile::round_up<int>(kSize * sizeof(Element) / 2, 16)>;

/// Eight lanes take 128 bytes of a row. A thread has one chunk of them in every `kPassRows`-th row.
template <int kThreads>
struct CopyShare {
  static_assert(kThreads % 64 == 0, "a thread's rows share their swizzle");
  static constexpr int kPassRows = kThreads / 8;
  int row = static_cast<int>(static_cast<tile::u32>(tile::thread_index()) % kThreads / 8);
  int chunk = static_cast<int>(static_cast<tile::u32>(tile::thread_index()) % 8);

  /// `source(ahead)` is the thread's first chunk of row `row + ahead`.
  template <int kSize, class Element, int kRows, int kColumns, class Source>
  __forceinline__ void copy(tile::SharedTile<Element, kRows, kColumns> to, int real_rows,
                            Source source) const {
    constexpr int kChunks = kSize * sizeof(Element) / 16;
    constexpr int kPaddedChunks = tile::round_up(kChunks, 2);
    const tile::u32 own = to.chunk(row, 8 * chunk);
#pragma unroll
    for (int ahead = 0; ahead < kRows; ahead += kPassRows) {
      if (ahead + kPassRows > kRows && ahead + row >= kRows) break;
      const char* const from = source(ahead);
#pragma unroll
      for (int panel = 0; 8 * panel < kPaddedChunks; ++panel) {
        const bool is_whole = 8 * panel + 8 <= kChunks;
        if (!is_whole && 8 * panel + chunk >= kPaddedChunks) break;
        tile::copy_async_or_zeros(
            own + ahead * tile::kPanelRowBytes + panel * to.kPanelBytes,
            from + panel * tile::kPanelRowBytes,
            ahead < real_rows - row && (is_whole || 8 * panel + chunk < kChunks));
      }
    }
  }
};

/// Starts the copies of `kSize` elements from each `row_at(r)`, which is aligned to 16 bytes. The
/// padding becomes zeros, and so do the rows from `real_rows` on, whose addresses are not read.
template <int kThreads, int kSize, class Tile, class RowAt>
__forceinline__ void copy_tile(Tile to, int real_rows, RowAt row_at) {
  const CopyShare<kThreads> own;
  own.template copy<kSize>(to, real_rows, [&](int ahead) {
    return reinterpret_cast<const char*>(row_at(own.row + ahead)) + 16 * own.chunk;
  });
}

/// The same for rows that lie in a line, from `first_row` up to `end_row`. They are less than 4 GiB
/// apart, which makes an address one instruction.
template <int kThreads, int kSize, class Element, int kRows, int kColumns>
__forceinline__ void copy_tile(tile::SharedTile<Element, kRows, kColumns> to, const Element* start,
                               tile::i64 row_stride, int first_row, int end_row) {
  const CopyShare<kThreads> own;
  tile::u32 stride = static_cast<tile::u32>(row_stride) * sizeof(Element);
  // Or the compiler keeps a 64-bit offset for each pass.
  tile::pin(stride);
  const char* first = reinterpret_cast<const char*>(start) + 16 * own.chunk +
                      tile::u64{stride} * static_cast<tile::u32>(first_row + own.row);
  tile::pin(first);
  own.template copy<kSize>(to, end_row - first_row, [&](int ahead) {
    return first + tile::u64{stride} * static_cast<tile::u32>(ahead);
  });
}

}  // namespace treadle::attention
