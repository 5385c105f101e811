// A mask that is given as data. Shared by the host and the device.
//
// A plan cuts the scores into cells of 64 by 64, and maps which are empty, partial or full. Only in
// a partial cell is the mask's detail read: each query's intervals of keys, or its bit for each
// key. No tile size enters it, so one plan serves every kernel.
#pragma once

#include "attention/band.h"
#include "tile/scalars.h"

namespace treadle::attention {

using tile::u32;

inline constexpr int kCell = 64;
inline constexpr int kWordColumns = 32 * kCell;

/// Whether there is a plan, and what its detail is.
enum class MaskForm : int { kNone, kCells, kIntervals, kBits };

/// Bit i is set if column `first` + i lies before `end`.
constexpr u32 bits_before(i32 end, i32 first) {
  return static_cast<u32>((tile::u64{1} << (tile::clamp(end, first, first + 32) - first)) - 1);
}
constexpr u32 bits_between(i32 begin, i32 end, i32 first) {
  return bits_before(end, first) & ~bits_before(begin, first);
}

/// 32 cells of a row: those in which something is visible, and those in which everything is.
struct CellWord {
  u32 any, all;

  /// Word `word` of a row that sees just `columns`.
  static constexpr CellWord of(ColumnRange columns, i32 word) {
    const auto own = [word](i32 column) {
      return tile::clamp(column, word * kWordColumns, (word + 1) * kWordColumns) -
             word * kWordColumns;
    };
    const i32 begin = own(columns.begin);
    const i32 end = own(columns.end);
    if (begin >= end) return {};
    return {bits_between(begin / kCell, tile::ceil_div(end, kCell), 0),
            bits_between(tile::ceil_div(begin, kCell), end / kCell, 0)};
  }
};

/// The cells of one sequence and head. Those outside the map are empty.
struct CellRows {
  const CellWord* words;
  i32 rows, row_words;

  [[nodiscard]] CellWord at(i32 row, i32 word) const {
    return row < rows && word < row_words ? words[i64{row} * row_words + word] : CellWord{};
  }
};

/// The rows of a packed map leave room for each sequence to start a cell of its own.
constexpr i32 first_packed_row(i32 first_token, i32 batch) { return first_token / kCell + batch; }

struct CellMap {
  CellWord* words;
  /// In words.
  i64 batch_stride, head_stride;
  i32 rows, row_words;
  bool packed;

  /// `first_token` is where a packed sequence starts.
  [[nodiscard]] CellRows of(i32 batch, i32 head, i32 first_token) const {
    const i32 first = packed ? tile::lesser(first_packed_row(first_token, batch), rows) : 0;
    return {words + batch * batch_stride + head * head_stride + i64{first} * row_words,
            rows - first, row_words};
  }
};

/// Where the detail of one sequence and head starts.
struct DetailStart {
  i64 element;
  i32 row;
};

/// int32 items for each query: the ends of its intervals, or its bits.
struct MaskDetail {
  const i32* data;
  i64 batch_stride, head_stride;
  u32 row_stride, item_stride;
  /// There are no items if there are no rows.
  i32 last_row, items;
  bool packed;

  [[nodiscard]] DetailStart start(i32 batch, i32 head, i32 first_token) const {
    return {batch * batch_stride + head * head_stride, packed ? first_token : 0};
  }

  [[nodiscard]] const i32* row(DetailStart start, i32 query) const {
    const u32 index = tile::lesser(start.row + query, last_row);
    return data + start.element + tile::u64{index} * row_stride;
  }

  [[nodiscard]] i32 intervals() const { return (items + 1) >> 1; }

  /// With an odd number of ends, the first interval starts at 0.
  [[nodiscard]] ColumnRange interval(const i32* row, i32 index) const {
    const u32 end = 2 * index + 1 - (items & 1);
    const i32* const at = row + tile::u64{end} * item_stride;
    return {end > 0 ? *(at - item_stride) : 0, *at};
  }

  /// Bit i is that of key `first` + i, up to the next multiple of 32 keys. The words are adjacent.
  [[nodiscard]] u32 bits(const i32* row, u32 first) const {
    return static_cast<i32>(first / 32) < items ? static_cast<u32>(row[first / 32]) >> first % 32
                                                : 0;
  }
};

/// The token at which a sequence starts. 0 without offsets.
inline i32 packed_start(const IndexArray& offsets, i32 batch) {
  if (offsets.data == nullptr) return 0;
  return static_cast<i32>(tile::clamp<i64>(offsets.at(batch), 0, kMostRows));
}

/// A plan as one pass of attention sees it.
struct PlannedMask {
  /// Its rows are the pass's rows.
  CellMap cells;
  MaskDetail detail;
  /// Query heads to each head of the mask.
  tile::Divisor query_heads;
  /// Those of Q and K, where the plan is packed.
  IndexArray q_offsets, kv_offsets;
};

/// Shared memory for the words on their way to a block's warps; see cell_walk.cuh.
inline constexpr int kCellStages = 4;
constexpr int cell_ring_bytes(MaskForm form, int consumers) {
  return form == MaskForm::kNone ? 0 : kCellStages * (16 + 24 + 8 * consumers);
}

}  // namespace treadle::attention
