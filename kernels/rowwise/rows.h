// Numbers the rows of a dense or packed batch. Shared by the host and the device.
#pragma once

#include "attention/sequence.h"
#include "tile/scalars.h"

namespace treadle::rowwise {

using attention::IndexArray;
using attention::RowLayout;
using tile::i32;
using tile::i64;

/// A row of a sequence, across all heads.
struct Row {
  i32 batch;
  /// Negative if there is no such row.
  i32 index;
};

/// A tensor of (batch, head, row, column).
struct Rows {
  void* data;
  RowLayout layout;
  i64 column_stride;

  /// Of head 0, in elements. Negative if the row lies outside a packed buffer.
  [[nodiscard]] i64 offset(Row row) const {
    const i64 at = layout.start(row.batch) + row.index * layout.row_stride;
    return layout.ragged() && at + layout.row_stride > layout.limit ? -1 : at;
  }
};

/// Gives every row of a tensor a number below `count`. Some numbers may have no row.
struct RowNumbers {
  i64 count;
  i32 batch, extent;
  /// The numbers are the rows of a packed buffer, which can be far fewer than batch * extent.
  bool by_token;

  [[nodiscard]] i32 length(const RowLayout& layout, i32 sequence) const {
    return attention::sequence_length({}, layout, sequence, extent);
  }

  [[nodiscard]] Row find(const RowLayout& layout, i64 number) const {
    const i32 sequence = by_token ? search(layout, number) : static_cast<i32>(number / extent);
    i64 index = number - i64{sequence} * extent;
    if (by_token) {
      const i64 distance = number * layout.row_stride - layout.start(sequence);
      index = distance < 0 ? -1 : distance / layout.row_stride;
    }
    return {sequence, index < length(layout, sequence) ? static_cast<i32>(index) : -1};
  }

  /// The last sequence that starts by this token.
  [[nodiscard]] i32 search(const RowLayout& layout, i64 token) const {
    const i64 offset = token * layout.row_stride / layout.multiplier;
    // In a decode step each sequence has one token, and this saves a chain of dependent loads.
    if (token < batch && layout.offsets.at(token) <= offset &&
        layout.offsets.at(token + 1) > offset) {
      return static_cast<i32>(token);
    }
    i32 low = 0;
    for (i32 high = batch; high - low > 1;) {
      const i32 middle = (low + high) / 2;
      (layout.offsets.at(middle) <= offset ? low : high) = middle;
    }
    return low;
  }
};

/// How a GPU shares out rows. A thread takes a unit, which is a few columns of one head, and a warp
/// takes a slab, which is some units of one row.
struct Slabs {
  tile::Divisor head_units;
  i32 row_units, slab_units, per_row;
  i64 count;
};

inline constexpr int kBlockThreads = 128;
inline constexpr int kWarpThreads = 32;
/// Columns that go in one access where strides and addresses allow.
inline constexpr int kVectorColumns = 8;

}  // namespace treadle::rowwise
