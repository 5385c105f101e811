// Where each new row goes. Shared by the host and the device.
#pragma once

#include "attention/cache_rows.h"
#include "rowwise/rows.h"

namespace treadle::rowwise {

/// The rows of one tensor on their way to another.
struct Transfer {
  Rows from, to;
  RowNumbers numbers;
  /// Of `to`, if that is a cache.
  attention::CacheRows cache;
  bool to_cache;
  /// Null for 1.
  const float* descale;
  i64 descale_batch_stride, descale_head_stride;
  /// Along the batch. Null if the rows are not rotated.
  IndexArray positions;
  /// Otherwise `positions` holds the first row's.
  bool position_for_each_row;
  i64 position_row_stride;
  Slabs slabs;

  [[nodiscard]] float descale_of(i32 batch, i32 head) const {
    return descale != nullptr ? descale[batch * descale_batch_stride + head * descale_head_stride]
                              : 1.0F;
  }
};

/// Cosines or sines.
struct AngleTable {
  const void* data;
  i64 position_stride, pair_stride;
};

/// One row's journey. Offsets are those of head 0, in elements.
struct Move {
  i32 batch;
  i64 from = -1, to = -1;
  i64 position;

  [[nodiscard]] bool dropped() const { return from < 0 || to < 0; }
};

struct AppendParameters {
  Transfer k, v, q;
  IndexArray kv_lengths;
  /// Of the type of `kv_lengths`. Null if they are not wanted.
  void* new_lengths;
  i64 new_lengths_stride;
  i32 capacity;
  AngleTable cos, sin;
  i64 last_position;
  i32 pairs;
  /// Whether every access can take kVectorColumns.
  bool vectors;

  /// Leaves room to add a row's index. What it changes is far outside any cache or table.
  static i64 bounded(i64 value) { return tile::clamp(value, -(i64{1} << 62), i64{1} << 62); }

  [[nodiscard]] i64 cache_offset(const Transfer& transfer, Row row) const {
    const i64 place = bounded(kv_lengths.at(row.batch)) + row.index;
    if (place < 0 || place >= capacity) return -1;
    const auto slot = static_cast<i32>(place);
    if (!transfer.cache.paged()) return transfer.to.offset({row.batch, slot});
    const i64 page = transfer.cache.entry(row.batch, slot);
    if (page < 0 || page > transfer.cache.last_page) return -1;
    return transfer.cache.paged_offset(page, slot);
  }

  [[nodiscard]] i64 position_of(const Transfer& transfer, Row row) const {
    const IndexArray& given = transfer.positions;
    const i64 at = row.batch * given.stride + row.index * transfer.position_row_stride;
    const i64 position = bounded(IndexArray{given.data, 1, given.wide}.at(at));
    return tile::clamp<i64>(position + (transfer.position_for_each_row ? 0 : row.index), 0,
                            last_position);
  }

  [[nodiscard]] Move move_of(const Transfer& transfer, i64 number) const {
    const Row row = transfer.numbers.find(transfer.from.layout, number);
    if (row.index < 0) return {};
    return {.batch = row.batch,
            .from = transfer.from.offset(row),
            .to = transfer.to_cache ? cache_offset(transfer, row) : transfer.to.offset(row),
            .position = transfer.positions.data != nullptr ? position_of(transfer, row) : 0};
  }

  void write_length(i32 batch) const {
    const i64 length = bounded(kv_lengths.at(batch)) + k.numbers.length(k.from.layout, batch);
    if (kv_lengths.wide) {
      static_cast<i64*>(new_lengths)[batch * new_lengths_stride] = length;
    } else {
      static_cast<i32*>(new_lengths)[batch * new_lengths_stride] =
          static_cast<i32>(tile::lesser<i64>(length, 0x7fffffff));
    }
  }
};

}  // namespace treadle::rowwise
