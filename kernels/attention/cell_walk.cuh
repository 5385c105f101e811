// Under a mask plan, a tile visits the blocks that its map names, from the last to the first.
//
// One producer warp reads the map, and passes each word that is not empty through a ring. The
// loaders and the consumers take a word's bits in turn, so a step costs them no access to memory.
#pragma once

#include "attention/mask_plan.h"
#include "tile/pipeline.cuh"
#include "tile/tile.cuh"

namespace treadle::attention {

/// A word of cells as one tile sees it. A block of 128 columns goes by the bit of its first cell,
/// except in `any`.
template <int kConsumers>
struct TileWord {
  i64 detail_element;
  i32 detail_row;
  i32 first_column;
  /// The blocks to visit, and how many more the tile has in later words.
  u32 visits;
  i32 later;
  u32 any[kConsumers], unmasked[kConsumers];
};

/// The first column of the last block in `visits`.
template <int kBlock>
__forceinline__ int top_column(u32 visits, int first_column) {
  return first_column + (31 - tile::count_leading_zeros(visits)) * kCell +
         tile::greater(kCell - kBlock, 0);
}

template <int kConsumers>
struct CellRing : tile::Ring<kCellStages> {
  using Word = TileWord<kConsumers>;
  static_assert(kBytes + kCellStages * sizeof(Word) ==
                cell_ring_bytes(MaskForm::kCells, kConsumers));

  [[nodiscard]] __forceinline__ Word& word(Position at) const {
    return tile::shared_object<Word>(address + kBytes + at.stage * sizeof(Word));
  }
};

/// What a consumer's rows see by position alone.
struct ConsumerRows {
  /// Negative if it has no rows.
  i32 first_token;
  ColumnRange unmasked;
};

/// The producer's side, for one tile. A whole warp calls each function. A `Tile` gives:
///
///   cells(), detail()   those of its sequence and head
///   columns()           the band, outside which it sees nothing
///   rows(consumer)      a ConsumerRows, which lie in one row of cells
///
/// The walk asks each time, since its warp has too few registers to keep the answers.
template <int kBlock, int kConsumers, class Tile>
class CellWalk {
  using Ring = CellRing<kConsumers>;
  using Word = typename Ring::Word;
  static_assert(2 * kCell % kBlock == 0);

 public:
  // The shuffles show the compiler that the warp stays together, so it can use uniform registers.
  __forceinline__ explicit CellWalk(const Tile& own)
      : tile_(own),
        top_(tile::shuffle(tile::greater(own.columns().end - 1, 0) / kWordColumns, 0)) {}

  /// Arrives on the barrier that publishes the tile, and sends its first words: few enough not to
  /// wait for the tile's own rows. An empty tile visits a block all the same, so its columns are
  /// cut off first, and that block is loaded as zeros.
  __forceinline__ void start(u32 barrier, i32& column_end, Ring ring, typename Ring::Position& at) {
    Word word = count_visits();
    tile::sync_warp();
    if (tile::lane_index() == 0) {
      if (left_ == 0) column_end = 0;
      tile::mbarrier_arrive(barrier);
    }
    if (left_ == 0) word = {.visits = 1};
    send(word, ring, at, kCellStages / 2);
  }

  __forceinline__ void finish(Ring ring, typename Ring::Position& at) {
#pragma unroll 1
    while (left_ > 0 && top_ >= 0) send(read(top_ - tile::lane_index()), ring, at, 32);
  }

 private:
  /// Returns the first 32 words that hold a visit, one to a lane. Most rows have no others.
  __forceinline__ Word count_visits() {
    const int bottom = tile::shuffle(tile_.columns().begin / kWordColumns, 0);
    const int last = top_;
#pragma unroll 1
    for (int index = last - tile::greater(last - bottom, 0) / 32 * 32;; index += 32) {
      const Word word = read(index - tile::lane_index());
      const int count = static_cast<int>(tile::warp_sum(tile::count_set_bits(word.visits)));
      left_ += count;
      if (count > 0) top_ = index;
      if (index == last) return top_ == last ? word : read(top_ - tile::lane_index());
    }
  }

  /// Sends up to `most` of the lanes' words, which count down from `top_`.
  __forceinline__ void send(Word word, Ring ring, typename Ring::Position& at, int most) {
    const int top = top_;
    top_ -= 32;
#pragma unroll 1
    for (u32 lanes = tile::ballot(word.visits != 0); lanes != 0; lanes &= lanes - 1) {
      const int owner = tile::count_set_bits((lanes - 1) & ~lanes);
      if (most-- == 0) {
        top_ = top - owner;
        return;
      }
      left_ = tile::greater(left_ - tile::count_set_bits(tile::shuffle(word.visits, owner)), 0);
      word.later = left_;
      ring.sleep_until_empty(at);
      if (tile::lane_index() == owner) {
        word.detail_element = tile_.detail().element;
        word.detail_row = tile_.detail().row;
        ring.word(at) = word;
        tile::mbarrier_arrive(ring.full(at));
      }
      tile::sync_warp();
      at.advance();
      if (left_ == 0) return;
    }
  }

  [[nodiscard]] __forceinline__ Word read(int index) const {
    Word word = {.first_column = index * kWordColumns};
    const u32 in_band = CellWord::of(tile_.columns(), index).any;
    const CellRows map = tile_.cells();
#pragma unroll
    for (int consumer = 0; consumer < kConsumers; ++consumer) {
      const ConsumerRows rows = tile_.rows(consumer);
      if (in_band == 0 || rows.first_token < 0) continue;
      const CellWord cells = map.at(rows.first_token / kCell, index);
      const u32 all = cells.all & CellWord::of(rows.unmasked, index).all;
      word.any[consumer] = cells.any & in_band;
      word.unmasked[consumer] = kBlock > kCell ? all & all >> 1 : all;
      word.visits |= word.any[consumer];
    }
    if constexpr (kBlock > kCell) word.visits = (word.visits | word.visits >> 1) & 0x55555555;
    return word;
  }

  const Tile tile_;
  /// The highest word that is still to be sent, and the blocks from there down.
  int top_;
  int left_ = 0;
};

/// The other side. A column is the first of a block, or negative once the tile has no more.
template <int kBlock, int kConsumers, bool kWholeWarp>
class CellCursor {
  using Ring = CellRing<kConsumers>;

 public:
  /// Returns a tile's first column.
  __forceinline__ int start(Ring ring, int consumer = 0) {
    ring.wait_full(at());
    take_word(ring, consumer);
    return top_column<kBlock>(visits_, uniform(ring.word(at()).first_column));
  }

  /// In place of `start`, where the word is known to have come.
  __forceinline__ void take_word(Ring ring, int consumer) {
    const auto& word = ring.word(at());
    visits_ = uniform(word.visits);
    later_ = uniform(word.later);
    unmasked_ = uniform(word.unmasked[consumer]);
  }

  /// Returns the column that follows `column`.
  __forceinline__ int next(Ring ring, int column, int consumer = 0) {
    if (!ends_cell(column)) return column - kBlock;
    visits_ ^= bit_of(column);
    if (visits_ != 0) return top_column<kBlock>(visits_, column & -kWordColumns);
    if constexpr (kWholeWarp) tile::sync_warp();
    if (!kWholeWarp || tile::lane_index() == 0) tile::mbarrier_arrive(ring.empty(at()));
    ++words_;
    return later_ > 0 ? start(ring, consumer) : -1;
  }

  /// Moves from an unmasked block over its unmasked neighbours in this word, and returns the column
  /// of the last.
  __forceinline__ int skip_unmasked(int column) {
    constexpr u32 kBlocks = kBlock > kCell ? 0x55555555 : ~0U;
    const u32 others = ~(visits_ & unmasked_) & kBlocks & (bit_of(column) - 1);
    const int cell =
        tile::round_up(32 - tile::count_leading_zeros(others), tile::ceil_div(kBlock, kCell));
    visits_ &= (2U << cell) - 1;
    return (column & -kWordColumns) + cell * kCell;
  }

  [[nodiscard]] __forceinline__ bool is_masked(int column) const {
    return (unmasked_ & bit_of(column)) == 0;
  }
  [[nodiscard]] __forceinline__ bool is_last(int column) const {
    return later_ == 0 && visits_ == bit_of(column) && ends_cell(column);
  }

  /// True once in each tile: when only `lead` steps are left to load. Each block takes `steps`.
  __forceinline__ bool nears_end(int column, int lead, int steps = 1) {
    const int blocks_after = later_ + tile::count_set_bits(visits_) - 1;
    const bool now = !claimed_ && i64{blocks_after} * steps <= lead;
    claimed_ = (claimed_ || now) && !is_last(column);
    return now;
  }

  /// Bit 0 is set if the consumer sees anything in the block's first cell, and bit 1 in its second.
  [[nodiscard]] __forceinline__ u32 seen_cells(Ring ring, int column, int consumer) const {
    return ring.word(at()).any[consumer] >> (static_cast<u32>(column) / kCell % 32);
  }
  [[nodiscard]] __forceinline__ DetailStart detail(Ring ring) const {
    return {ring.word(at()).detail_element, ring.word(at()).detail_row};
  }

 private:
  /// The shuffle shows the compiler that branches on the value do not diverge.
  template <class T>
  static __forceinline__ T uniform(T value) {
    if constexpr (kWholeWarp) return tile::shuffle(value, 0);
    return value;
  }
  static __forceinline__ u32 bit_of(int column) {
    return 1U << (static_cast<u32>(column) / kCell % 32);
  }
  static __forceinline__ bool ends_cell(int column) {
    return kBlock >= kCell || column % kCell == 0;
  }
  [[nodiscard]] __forceinline__ typename Ring::Position at() const {
    return {static_cast<int>(words_ % kCellStages), words_ / kCellStages % 2};
  }

  /// Those that it has finished with.
  u32 words_ = 0;
  u32 visits_ = 0;
  u32 unmasked_ = 0;
  int later_ = 0;
  bool claimed_ = false;
};

}  // namespace treadle::attention
