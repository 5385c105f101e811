// Where each sequence lies, and which keys its queries see. Shared by the host and the device.
#pragma once

#include "attention/sequence.h"
#include "tile/scalars.h"

namespace treadle::selection {

using attention::IndexArray;
using tile::i32;
using tile::i64;
using tile::u32;
using tile::u64;

/// A (batch, row, head[, column]) tensor, or none.
struct Strided {
  void* data;
  i64 strides[4];

  [[nodiscard]] i64 offset(i32 batch, i32 row, i32 head, i32 column = 0) const {
    return batch * strides[0] + row * strides[1] + head * strides[2] + column * strides[3];
  }
  template <class T>
  [[nodiscard]] T* at(i32 batch, i32 row, i32 head, i32 column = 0) const {
    return static_cast<T*>(data) + offset(batch, row, head, column);
  }
};

/// Rows are those of the tensors, and keys count from `first_key`.
struct Sequence {
  i32 batch;
  /// Among those packed in the batch entry. It is -1 or their count for the rows outside them.
  i32 number;
  i32 first_query, end_query;
  i32 first_key, keys;
  i32 position;
  /// 0 without a causal mask.
  i32 ratio;

  /// The keys that the causal mask leaves, if there were enough.
  [[nodiscard]] i32 reach(i32 row) const {
    if (ratio == 0) return keys;
    return tile::greater(position + tile::greater(row - first_query, 0) + 1, 0) / ratio;
  }
  [[nodiscard]] i32 visible(i32 row) const { return tile::lesser(reach(row), keys); }

  /// The end of the row's pools that compete in a top-k.
  [[nodiscard]] i32 competing(i32 row, i32 pool, i32 reserved) const {
    const i32 pools = tile::ceil_div(keys, pool);
    return ratio == 0 ? pools : tile::clamp(reach(row) / pool - reserved, 0, pools);
  }
};

/// The rows `begin` to `end` of some batch entries.
struct Chunk {
  i32 first_batch, batches;
  i32 begin, end;
};

/// Rows of one sequence. There may be none.
struct Run {
  Sequence sequence;
  i32 begin, end;
};

struct Sequences {
  static constexpr i64 kFurthestPosition = (1 << 30) - 1;

  IndexArray q_offsets, kv_offsets, kv_lengths, positions;
  /// Those packed in a batch entry, if there are offsets.
  i32 count;
  i32 queries, keys, most_keys, ratio;

  [[nodiscard]] bool is_packed() const { return count >= 0; }

  [[nodiscard]] Sequence at(i32 batch, i32 number) const {
    Sequence one = {batch, number, 0, queries, 0, keys, 0, ratio};
    if (is_packed()) {
      one.first_query = bound(q_offsets, number, 0, queries);
      one.end_query = bound(q_offsets, number + 1, one.first_query, queries);
      one.keys = 0;
      if (number < 0 || number >= count) return one;
      one.first_key = bound(kv_offsets, number, 0, keys);
      one.keys = bound(kv_offsets, number + 1, one.first_key, keys) - one.first_key;
    }
    one.keys = tile::lesser(one.keys, most_keys);
    if (kv_lengths.data != nullptr) one.keys = entry(kv_lengths, batch + number, 0, one.keys);
    if (positions.data != nullptr) {
      one.position = entry(positions, batch + number, -kFurthestPosition, kFurthestPosition);
    }
    return one;
  }

  [[nodiscard]] Sequence of_query(i32 batch, i32 row) const {
    if (!is_packed()) return at(batch, 0);
    return at(batch, last_where([&](i32 number) { return q_offsets.at(number) <= row; }));
  }

  /// The runs of `size` rows in each entry of a chunk, some of which are empty.
  [[nodiscard]] i32 runs(const Chunk& chunk, i32 size) const {
    const i32 rows = chunk.end - chunk.begin;
    return is_packed() ? rows / size + count + 2 : tile::ceil_div(rows, size);
  }

  /// Runs start at multiples of `size` from the start of their sequence or of the chunk. `offsets`
  /// are those of the queries or of the keys.
  [[nodiscard]] Run run(const IndexArray& offsets, const Chunk& chunk, i32 size, i32 index) const {
    const i32 batch = chunk.first_batch + index / runs(chunk, size);
    index %= runs(chunk, size);
    i32 number = 0;
    i32 begin = chunk.begin;
    i32 end = chunk.end;
    if (is_packed()) {
      const auto first_run = [&](i32 of) {
        return (bound(offsets, of, chunk.begin, chunk.end) - chunk.begin) / size + of + 1;
      };
      number = last_where([&](i32 of) { return first_run(of) <= index; });
      index -= first_run(number);
      begin = bound(offsets, number, chunk.begin, chunk.end);
      end = bound(offsets, number + 1, begin, chunk.end);
    }
    begin = static_cast<i32>(tile::lesser<i64>(begin + i64{index} * size, end));
    return {at(batch, number), begin, tile::lesser(begin + size, end)};
  }

 private:
  static i32 entry(const IndexArray& array, i32 index, i64 least, i64 most) {
    return static_cast<i32>(tile::clamp(array.at(index), least, most));
  }

  [[nodiscard]] i32 bound(const IndexArray& offsets, i32 number, i32 least, i32 most) const {
    return number < 0 ? least : number > count ? most : entry(offsets, number, least, most);
  }

  /// From -1 to `count`.
  template <class Test>
  [[nodiscard]] i32 last_where(const Test& holds) const {
    i32 low = -1;
    for (i32 high = count; low < high;) {
      const i32 middle = high - (high - low) / 2;
      if (holds(middle)) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return low;
  }
};

}  // namespace treadle::selection
