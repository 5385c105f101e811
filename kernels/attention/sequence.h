// Where each sequence of a batch lies. Shared by the host and the device, so that every engine
// clamps lengths and offsets in the same way.
#pragma once

#include "tile/scalars.h"

namespace treadle::attention {

using tile::i32;
using tile::i64;

/// A vector of int32 or int64, or none.
struct IndexArray {
  const void* data;
  i64 stride;
  bool wide;

  [[nodiscard]] i64 at(i64 index) const {
    return wide ? static_cast<const i64*>(data)[index * stride]
                : static_cast<const i32*>(data)[index * stride];
  }
};

/// The outer layout of a (batch, head, row, ...) tensor, in elements.
struct RowLayout {
  i64 batch_stride;
  i64 head_stride;
  i64 row_stride;
  /// The rest is for ragged tensors, whose row stride and multiplier are positive.
  IndexArray offsets;
  i64 multiplier;
  /// total_rows * row_stride; very large if the buffer's size is unknown.
  i64 limit;
  /// limit / multiplier, which would take a lone warp long.
  i64 last_offset;
  /// Cleared in every start, so that a bad offset cannot cause a misaligned access.
  i64 low_bits;

  [[nodiscard]] bool ragged() const { return offsets.data != nullptr; }

  [[nodiscard]] i64 offset(i32 head, i32 row) const {
    return head * head_stride + row * row_stride;
  }

  [[nodiscard]] i64 start(i32 batch) const {
    if (!ragged()) return batch * batch_stride;
    return tile::clamp<i64>(offsets.at(batch), 0, last_offset) * multiplier & ~low_bits;
  }

  /// Whole rows between two elements, at most `most`.
  [[nodiscard]] i32 rows_between(i64 from, i64 to, i32 most) const {
    return static_cast<i32>(tile::clamp<i64>((to - from) / row_stride, 0, most));
  }

  /// How many of `rows` rows from element `from` lie inside the buffer.
  [[nodiscard]] i32 fit(i64 from, i32 rows) const {
    return ragged() && from + rows * row_stride > limit ? rows_between(from, limit, rows) : rows;
  }
};

struct BatchLayout {
  RowLayout q, k, v, output, lse;
  IndexArray q_lengths, kv_lengths, kv_starts;
  i32 batch, q_extent, kv_extent;
  bool has_lse;
  bool fill_unused_rows;

  /// With `fill_unused_rows`, the rows before the first offset and after the last count as two
  /// more sequences, which have no queries.
  [[nodiscard]] i32 sequence_count() const { return batch + (fill_unused_rows ? 2 : 0); }
};

struct Sequence {
  /// Elements from each tensor's base to row 0 of head 0.
  i64 q_start, k_start, v_start, output_start, lse_start;
  i32 batch;
  i32 q_length, kv_length;
  /// The row of K and V that is key 0. It is not part of their starts, nor of `kv_length`.
  i32 kv_first;
  /// Rows to write. Those from `q_length` on get O = 0 and LSE = -inf.
  i32 output_rows, lse_rows;

  [[nodiscard]] i32 rows() const { return tile::greater(output_rows, lse_rows); }
};

inline constexpr i32 kMostRows = (1 << 30) - 1;

/// The whole extent if there are no lengths.
inline i32 length_within(const IndexArray& lengths, i32 batch, i32 extent) {
  if (lengths.data == nullptr) return extent;
  return static_cast<i32>(tile::clamp<i64>(lengths.at(batch), 0, extent));
}

inline i32 sequence_length(const IndexArray& lengths, const RowLayout& layout, i32 batch,
                           i32 extent) {
  if (lengths.data != nullptr || !layout.ragged()) return length_within(lengths, batch, extent);
  return layout.rows_between(layout.start(batch), layout.start(batch + 1), extent);
}

inline i32 rows_to_write(const RowLayout& result, bool fill_unused_rows, i32 batch, i32 length,
                         i32 extent) {
  if (!result.ragged()) return extent;
  const i64 start = result.start(batch);
  const i32 used = result.fit(start, length);
  if (!fill_unused_rows) return used;
  return tile::greater(used, result.rows_between(start, result.start(batch + 1), kMostRows));
}

inline void describe_margin(const RowLayout& result, i32 batch, bool leading, i64& start,
                            i32& rows) {
  if (!result.ragged()) return;
  start = leading ? 0 : result.start(batch);
  rows = result.rows_between(start, leading ? result.start(0) : result.limit, kMostRows);
}

/// `index` is below `layout.sequence_count()`. Whatever the lengths and offsets hold, the result
/// lies inside every tensor whose size is known.
inline Sequence describe_sequence(const BatchLayout& layout, i32 index) {
  Sequence s = {};
  if (index >= layout.batch) {
    const bool leading = index == layout.batch;
    describe_margin(layout.output, layout.batch, leading, s.output_start, s.output_rows);
    if (layout.has_lse) describe_margin(layout.lse, layout.batch, leading, s.lse_start, s.lse_rows);
    return s;
  }
  s.batch = index;
  s.q_start = layout.q.start(index);
  s.k_start = layout.k.start(index);
  s.v_start = layout.v.start(index);
  s.q_length = sequence_length(layout.q_lengths, layout.q, index, layout.q_extent);
  s.q_length = layout.q.fit(s.q_start, s.q_length);
  s.kv_length = sequence_length(layout.kv_lengths, layout.k, index, layout.kv_extent);
  s.kv_length = layout.v.fit(s.v_start, layout.k.fit(s.k_start, s.kv_length));
  if (layout.kv_starts.data != nullptr) {
    s.kv_first = static_cast<i32>(tile::clamp<i64>(layout.kv_starts.at(index), 0, s.kv_length));
    s.kv_length -= s.kv_first;
  }
  s.output_start = layout.output.start(index);
  s.output_rows =
      rows_to_write(layout.output, layout.fill_unused_rows, index, s.q_length, layout.q_extent);
  if (layout.has_lse) {
    s.lse_start = layout.lse.start(index);
    s.lse_rows =
        rows_to_write(layout.lse, layout.fill_unused_rows, index, s.q_length, layout.q_extent);
  }
  return s;
}

}  // namespace treadle::attention
