// Fills in the maps of a mask plan, a word at a time. Shared by the host and the device.
//
// One lane may look at all of a word, or 32 at a share each, whose findings are then joined.
#pragma once

#include "attention/mask_plan.h"

namespace treadle::mask_plan {

using attention::CellMap;
using attention::CellWord;
using attention::IndexArray;
using attention::kCell;
using attention::MaskForm;
using tile::i32;
using tile::i64;
using tile::u32;

/// The queries, or the keys.
struct Tokens {
  IndexArray offsets;
  i32 extent, total;

  [[nodiscard]] i32 start(i32 batch) const { return attention::packed_start(offsets, batch); }
  [[nodiscard]] i32 length(i32 batch) const {
    if (offsets.data == nullptr) return extent;
    return tile::clamp(tile::lesser(start(batch + 1), total) - start(batch), 0, extent);
  }
};

/// A tensor with a row for each block of queries. Strides count elements.
struct BlockRows {
  IndexArray values;
  i64 batch_stride, head_stride, row_stride, item_stride;
  i32 items;

  [[nodiscard]] i64 start(i32 batch, i32 head, i32 row) const {
    return batch * batch_stride + head * head_stride + row * row_stride;
  }
};

enum class BlockForm : int { kNone, kLists, kBits };

struct Finding {
  /// The cells that the blocks allow, and those that the detail allows in part and in full.
  u32 listed = 0, any = 0, all = ~0U;

  void join(const Finding& other) {
    listed |= other.listed;
    any |= other.any;
    all &= other.all;
  }
  [[nodiscard]] CellWord word() const { return {listed & any, listed & any & all}; }
};

/// The items from `first` on, `step` apart.
struct Share {
  i32 first, step;
};

/// Of a word. `row` counts from the start of the sequence.
struct Place {
  i32 batch, head, row, word;
  CellWord* result;
};

struct PlannerParameters {
  MaskForm form;
  attention::MaskDetail detail;
  BlockForm block_form;
  BlockRows blocks, counts;
  /// In cells.
  tile::Divisor query_block, key_block;
  Tokens queries, keys;
  i32 sequences;
  CellMap by_queries;

  /// The map to fill, and its dims. The one by keys is made from the one by queries.
  bool transposes;
  CellMap map;
  tile::Divisor heads, rows, row_words;
  i32 words;
  /// A thread has a word to itself.
  bool by_threads;

  [[nodiscard]] Place place_of(i32 index) const {
    const i32 line = row_words.divide(index);
    const i32 matrix = rows.divide(line);
    Place at = {heads.divide(matrix), heads.remainder(matrix), rows.remainder(line),
                row_words.remainder(index), nullptr};
    at.result = map.words + at.batch * map.batch_stride + at.head * map.head_stride +
                i64{at.row} * map.row_words + at.word;
    if (!map.packed) return at;
    const auto first_row = [this](i32 batch) {
      return attention::first_packed_row((transposes ? keys : queries).start(batch), batch);
    };
    for (i32 end = sequences; end - at.batch > 1;) {
      const i32 middle = at.batch + (end - at.batch) / 2;
      (first_row(middle) <= at.row ? at.batch : end) = middle;
    }
    at.row = sequences > 0 ? at.row - first_row(at.batch) : -1;
    return at;
  }

  [[nodiscard]] Finding look(const Place& at, Share share) const {
    if (at.row < 0) return {};
    const i32 real_rows = (transposes ? keys : queries).length(at.batch) - at.row * kCell;
    const i32 columns = (transposes ? queries : keys).length(at.batch);
    const u32 real_cells = CellWord::of({0, columns}, at.word).any;
    if (real_rows <= 0 || real_cells == 0) return {};
    Finding found =
        transposes ? transposed(at, share) : of_detail(at, tile::lesser(real_rows, kCell), share);
    found.listed = real_cells & (transposes ? ~0U : listed(at, share));
    return found;
  }

 private:
  static Finding of_cell(i32 cell, bool any, bool all) {
    return {0, any ? 1U << cell : 0, all ? ~0U : ~(1U << cell)};
  }

  [[nodiscard]] Finding transposed(const Place& at, Share share) const {
    const attention::CellRows source = by_queries.of(at.batch, at.head, queries.start(at.batch));
    const u32 bit = 1U << at.row % 32;
    Finding found;
#pragma unroll 8
    for (i32 cell = share.first; cell < 32; cell += share.step) {
      const CellWord cells = source.at(32 * at.word + cell, at.row / 32);
      found.join(of_cell(cell, (cells.any & bit) != 0, (cells.all & bit) != 0));
    }
    return found;
  }

  [[nodiscard]] Finding of_detail(const Place& at, i32 real_rows, Share share) const {
    if (form == MaskForm::kCells) return {0, ~0U, ~0U};
    const attention::DetailStart start = detail.start(at.batch, at.head, queries.start(at.batch));
    const i32 distinct_rows = detail.row_stride == 0 ? 1 : real_rows;
    Finding found;
    if (form == MaskForm::kIntervals) {
      for (i32 i = share.first; i < distinct_rows; i += share.step) {
        const i32* const row = detail.row(start, at.row * kCell + i);
        CellWord cells = {};
        for (i32 n = 0; n < detail.intervals(); ++n) {
          const CellWord own = CellWord::of(detail.interval(row, n), at.word);
          cells = {cells.any | own.any, cells.all | own.all};
        }
        found.join({0, cells.any, cells.all});
      }
      return found;
    }
    for (i32 cell = share.first; cell < 32; cell += share.step) {
      const i32 first_key = (32 * at.word + cell) * kCell;
#pragma unroll 8
      for (i32 i = 0; i < distinct_rows; ++i) {
        const i32* const row = detail.row(start, at.row * kCell + i);
        const u32 low = detail.bits(row, first_key);
        const u32 high = detail.bits(row, first_key + 32);
        found.join(of_cell(cell, (low | high) != 0, (low & high) == ~0U));
      }
    }
    return found;
  }

  [[nodiscard]] u32 listed(const Place& at, Share share) const {
    if (block_form == BlockForm::kNone) return ~0U;
    const i32 row = query_block.divide(at.row);
    const i64 start = blocks.start(at.batch, at.head, row);
    u32 cells = 0;
    if (block_form == BlockForm::kBits) {
      const auto* const bytes = static_cast<const tile::u8*>(blocks.values.data);
      for (i32 cell = share.first; cell < 32; cell += share.step) {
        const i32 block = key_block.divide(32 * at.word + cell);
        if (block / 8 >= blocks.items) break;
        cells |= (bytes[start + block / 8 * blocks.item_stride] >> block % 8 & 1U) << cell;
      }
      return cells;
    }
    i64 count = blocks.items;
    if (counts.values.data != nullptr) {
      count = tile::lesser(count, counts.values.at(counts.start(at.batch, at.head, row)));
    }
    const i32 last_block = key_block.divide(keys.extent / kCell);
#pragma unroll 4
    for (i32 slot = share.first; slot < count; slot += share.step) {
      const i64 block = blocks.values.at(start + slot * blocks.item_stride);
      if (block < 0 || block > last_block) continue;
      const i32 first = static_cast<i32>(block) * key_block.value;
      cells |= attention::bits_between(first, first + key_block.value, 32 * at.word);
    }
    return cells;
  }
};

}  // namespace treadle::mask_plan
