// Hands a persistent block its tiles, one after another. A whole warp calls `next`.
#pragma once

#include "attention/tile_order.h"
#include "tile/ptx/mbarrier.cuh"
#include "tile/tile.cuh"

namespace treadle::attention {

template <class Description>
struct NextTile {
  Description sequence;
  i32 unit;
  /// Counted from the sequence's first rows, and from its last.
  i32 rank, reverse_rank;
  bool finished;
  /// That of its TileTurn.
  i32 slot = -1;

  static __forceinline__ NextTile dense(const TileOrder<Description>& order, TilePlace place) {
    if (place.unit < 0) return {.finished = true};
    const bool by_batch = order.inner_batch > 0;
    const u32 count = by_batch ? order.inner_batch : order.shape.units;
    const auto outer = static_cast<i32>(static_cast<u32>(place.unit) / count);
    const auto inner = static_cast<i32>(place.unit - outer * count);
    return {dense_entry(order.dense, by_batch ? inner : outer), by_batch ? outer : inner,
            place.rank, static_cast<i32>(order.fixed.tiles_per_unit) - 1 - place.rank};
  }

  static __forceinline__ NextTile padded(const TileOrder<Description>& order, TilePlace place) {
    NextTile next = dense(order, place);
    if (!next.finished) shorten(next.sequence, order.lengths);
    return next;
  }

  /// Tile `index` of a dense batch of which some are cut.
  static __forceinline__ TilePlace place_among_cut(const TileOrder<Description>& order, u32 index) {
    const u32 tiles_per_unit = order.fixed.tiles_per_unit;
    if (index >= order.cuts.tiles) return {-1, 0};
    return place_in_sequence({.units = static_cast<i32>(order.cuts.tiles / tiles_per_unit)},
                             tiles_per_unit, order.cuts.section_units, index);
  }

  static __forceinline__ NextTile claimed(const TileOrder<Description>& order, u32 index) {
    const auto [sequences, tiles_per_unit, section_units] = order.claimed;
    const u32 tiles = order.shape.units * tiles_per_unit;
    if (index >= sequences * tiles) return {.finished = true};
    const TilePlace place =
        place_in_sequence(order.shape, tiles_per_unit, section_units, index % tiles);
    return {dense_entry(order.dense, static_cast<i32>(index / tiles)), place.unit, place.rank,
            static_cast<i32>(tiles_per_unit) - 1 - place.rank};
  }

  static __forceinline__ NextTile listed(const TileOrder<Description>& order, int entry,
                                         u32 index) {
    if (entry == order.table.count) return {.finished = true};
    const TableEntry<Description>& line = order.table.entries[entry];
    const TilePlace place = line.place(order.shape, index);
    if (place.unit < 0) return {.finished = true};
    return {line.sequence, place.unit, place.rank,
            static_cast<i32>(line.tiles_per_unit) - 1 - place.rank};
  }
};

/// Those that a tile of the forward pass sees.
__forceinline__ ColumnRange visible_keys(const TileOrder<Sequence>& order,
                                         const NextTile<Sequence>& next) {
  return Visibility::of(order.band, next.sequence.q_length, next.sequence.kv_length)
      .any(order.band, next.reverse_rank * order.shape.tokens, order.shape.tokens);
}

/// Moves `entry` on to the one that holds tile `index`, 32 at a time; to the count if none does.
template <class Description>
__forceinline__ void find_entry(const SequenceTable<Description>& table, u32 index, int& entry) {
  for (int passed = 32; passed == 32; entry += passed) {
    const int i = entry + tile::lane_index();
    passed =
        tile::count_set_bits(tile::ballot(i < table.count && table.entries[i].tile_end <= index));
  }
}

/// Blocks of the streamed tensors still to load when the next tile is claimed: enough to cover the
/// latency of the claim and of the tile's own rows. Claiming sooner would unbalance the end.
inline constexpr int kClaimLead = 3;

/// With `kMayClaim`, an empty table stands for `TileOrder::claimed`. The first tile then starts
/// while the grid before still clears the counter. Otherwise it stands for `TileOrder::lengths`.
template <bool kDeviceLengths, bool kCuts, bool kPlanned, bool kMayClaim = false>
class TileSource {
 public:
  /// Blocks of a cluster get the same tiles. With lengths on the device there is no cluster. Where
  /// tiles are claimed, the loader arrives on `claim_barrier` when it nears the end of a tile.
  template <class Description>
  __forceinline__ NextTile<Description> next(const TileOrder<Description>& order, int cluster,
                                             u32 claim_barrier) {
    const u32 round = round_++;
    TileTurn turn = {.slot = -1};
    NextTile<Description> next;
    if (!kDeviceLengths || (!kPlanned && order.table.count == 0)) {
      const u32 block = tile::block_index() >> (cluster - 1);
      const u32 blocks = tile::block_count() >> (cluster - 1);
      TilePlace place;
      if constexpr (kCuts) {
        turn = order.cuts.turn(snake(round, block, blocks));
        place = NextTile<Description>::place_among_cut(order, turn.tile);
      } else {
        place = order.fixed.place(round, block, blocks);
      }
      next = kDeviceLengths ? NextTile<Description>::padded(order, place)
                            : NextTile<Description>::dense(order, place);
    } else {
      u32 index = tile::block_index();
      const bool lacks_table = kMayClaim && order.table.count == 0;
      if (kMayClaim && round == (lacks_table ? 1 : 0)) tile::wait_for_previous_grid();
      if (round > 0) {
        tile::mbarrier_sleep(claim_barrier, (round - 1) % 2);
        if (tile::lane_index() == 0) {
          index = tile::block_count() + tile::atomic_add(order.table.claimed_tiles, 1);
        }
        index = tile::shuffle(index, 0);
      }
      if (lacks_table) return NextTile<Description>::claimed(order, index);
      turn = kCuts ? order.cuts.turn(index) : TileTurn{index, -1};
      find_entry(order.table, turn.tile, entry_);
      next = NextTile<Description>::listed(order, entry_, turn.tile);
    }
    if (!next.finished) next.slot = turn.slot;
    return next;
  }

 private:
  u32 round_ = 0;
  int entry_ = 0;
};

/// For the kernels that put parts together: the cut tile of this number. A whole warp calls it.
template <class Description>
__forceinline__ NextTile<Description> cut_tile(const TileOrder<Description>& order, u32 number) {
  using Next = NextTile<Description>;
  const u32 index = order.cuts.first + number;
  if (order.table.count == 0) return Next::padded(order, Next::place_among_cut(order, index));
  int entry = 0;
  find_entry(order.table, index, entry);
  return Next::listed(order, entry, index);
}

}  // namespace treadle::attention
