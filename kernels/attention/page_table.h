// Unpacks a ragged page table into a dense one. Shared by the host and the device.
#pragma once

#include "attention/sequence.h"

namespace treadle::attention {

inline constexpr int kUnpackThreads = 256;

struct UnpackParameters {
  /// With a stride of 1, since `rows` counts in elements.
  IndexArray packed;
  RowLayout rows;
  IndexArray kv_lengths;
  /// (batch, pages), row-major.
  i64* dense;
  i64 batch, pages, page_size;

  /// Entries that a sequence does not use may lie outside the buffer, so they become 0 unread.
  void unpack(i64 index) const {
    const auto sequence = static_cast<i32>(index / pages);
    const i64 page = index % pages;
    const i64 start = rows.start(sequence);
    const i64 at = start + page * rows.row_stride;
    const bool is_used = kv_lengths.data != nullptr ? page * page_size < kv_lengths.at(sequence)
                                                    : at < rows.start(sequence + 1);
    dense[index] = is_used && at < rows.limit ? packed.at(at) : 0;
  }
};

}  // namespace treadle::attention
