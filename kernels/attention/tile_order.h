// The order in which tiles are handed out.
//
// A unit is a group of query heads that share a tile. Units are taken in sections whose K and V fit
// in L2, and within a section the last queries, which see most keys, come first.
#pragma once

#include "attention/band.h"
#include "attention/sequence.h"
#include "tile/scalars.h"

namespace treadle::attention {

using tile::u32;

struct TileGrid {
  u32 units;
  u32 section_units;
  /// Tiles along the queries of one unit.
  u32 q_tiles;
};

struct TilePlace {
  i32 unit, q_tile;
};

/// With `zigzag`, every other section runs backwards, so that the cost of a tile never jumps. That
/// lets a fixed assignment balance. The last section always ends on its cheapest tiles.
inline TilePlace place_tile(const TileGrid& grid, u32 index, bool zigzag) {
  const u32 section = index / (grid.section_units * grid.q_tiles);
  const u32 first_unit = section * grid.section_units;
  const u32 units = tile::lesser(grid.section_units, grid.units - first_unit);
  const u32 within = index - first_unit * grid.q_tiles;
  const u32 rank = within / units;
  const bool rising = zigzag && (grid.units - 1 - first_unit) / grid.section_units % 2 == 1;
  return {static_cast<i32>(first_unit + within - rank * units),
          static_cast<i32>(rising ? rank : grid.q_tiles - 1 - rank)};
}

/// Block `block` of `blocks` takes one tile of each round, from alternate ends.
inline u32 snake_index(u32 round, u32 block, u32 blocks) {
  return round * blocks + (round % 2 == 0 ? block : blocks - 1 - block);
}

struct TileShape {
  /// Query tokens in a tile.
  i32 tokens;
  /// Units in a sequence, and how many of them read the same K.
  i32 units, units_per_kv_head;
  /// Keys of one head that a section's K and V may add up to.
  i32 section_keys;
};

/// The tiles of `sequences` sequences like this one, in sections of nearly equal size.
inline TileGrid tile_grid(const TileShape& shape, const Sequence& sequence, i32 sequences) {
  const u32 units = shape.units * sequences;
  const u32 kv_heads = tile::greater<u32>(units / shape.units_per_kv_head, 1);
  const u32 fitting = tile::greater(shape.section_keys / tile::greater(sequence.kv_length, 1), 1);
  const u32 sections = tile::ceil_div(kv_heads, fitting);
  return {units, tile::ceil_div(kv_heads, sections) * shape.units_per_kv_head,
          static_cast<u32>(tile::ceil_div(sequence.rows(), shape.tokens))};
}

/// One line of the table that orders a batch whose lengths are on the device.
struct TableEntry {
  Sequence sequence;
  TileGrid grid;
  /// Tiles up to and including this sequence's.
  u32 tile_end;
};

/// In the workspace. The sequences with the longest tiles come first.
struct SequenceTable {
  i32* claimed_tiles;
  TableEntry* entries;
  i32 count;
};

inline constexpr int kTableThreads = 512;
inline constexpr int kTableSharedBytes = 4 * (kTableThreads + 32);

struct TableParameters {
  BatchLayout layout;
  Band band;
  TileShape shape;
  SequenceTable table;
};

}  // namespace treadle::attention
