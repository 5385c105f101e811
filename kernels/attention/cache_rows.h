// Where the rows of a KV cache lie, paged or not. Shared by the host and the device.
#pragma once

#include "attention/sequence.h"
#include "tile/scalars.h"

namespace treadle::attention {

/// How a block of keys or values reaches shared memory.
enum class Loader : int {
  /// One TMA box, for rows that lie in a line.
  kBlocks,
  /// Several, for pages whose size is a multiple of 8.
  kPages,
  /// cp.async, which can start and stop at any row.
  kRows
};

/// Offsets are in elements, from a sequence's start. That is 0 in a pool.
struct CacheRows {
  /// Along the pages of one sequence. Null if the cache is not paged.
  IndexArray table;
  i64 table_batch_stride;
  i64 page_stride, head_stride, row_stride;
  tile::Divisor page_size;
  i32 last_page;

  [[nodiscard]] bool paged() const { return table.data != nullptr; }

  /// The table's entry for a row, as it stands there.
  [[nodiscard]] i64 entry(i32 batch, i32 row) const {
    const i64 at = batch * table_batch_stride + page_size.divide(row) * table.stride;
    return table.wide ? static_cast<const i64*>(table.data)[at]
                      : static_cast<const i32*>(table.data)[at];
  }

  /// In head 0 of a pool. It is apart from `entry` so that a kernel can read the table ahead.
  [[nodiscard]] i64 paged_offset(i64 entry, i32 row) const {
    return tile::clamp<i64>(entry, 0, last_page) * page_stride +
           page_size.remainder(row) * row_stride;
  }

  [[nodiscard]] i64 offset(i32 batch, i32 head, i32 row) const {
    return head * head_stride + (paged() ? paged_offset(entry(batch, row), row) : row * row_stride);
  }
};

}  // namespace treadle::attention
