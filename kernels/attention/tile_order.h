// The order in which tiles are handed out.
//
// A unit is a group of heads that share a tile. A unit's tiles are ranked by cost, the dearest
// first. Units that stream the same tensors are kept close, so that they meet in L2.
#pragma once

#include "attention/band.h"
#include "attention/sequence.h"
#include "attention/tile_cuts.h"
#include "tile/scalars.h"

namespace treadle::attention {

struct TilePlace {
  /// Negative once there are no more tiles.
  i32 unit;
  i32 rank;
};

struct TileShape {
  /// Tokens in a tile.
  i32 tokens;
  /// Units in a sequence, and how many in a row stream the same head.
  i32 units, sharing_units;
  /// Streamed rows, summed over heads, that can stay in L2 together.
  i32 section_rows;
};

/// Tile `index` of a section of units, whose tiles run in order of rank.
inline TilePlace place_in_section(u32 first_unit, u32 units, u32 index) {
  return {static_cast<i32>(first_unit + index % units), static_cast<i32>(index / units)};
}

/// Rounds go to and fro over the blocks, so that a falling cost favours none of them.
inline u32 snake(u32 round, u32 block, u32 blocks) {
  return round * blocks + (round % 2 ? blocks - 1 - block : block);
}

/// For equal lengths: an assignment that balances with no counter to reset. Blocks first take tiles
/// in pairs, a dear and a cheap one from the two ends of a section, which under a causal mask all
/// cost the same. The middle of the last section is then dealt out singly, ending on the cheapest.
struct FixedOrder {
  u32 tiles_per_unit;
  u32 section_units, sections_before_last, last_units;
  u32 pairs_per_block;

  static FixedOrder of(const TileShape& shape, i32 sequences, i32 rows, u32 blocks) {
    const u32 units = shape.units * sequences;
    const u32 tiles = tile::greater(tile::ceil_div(rows, shape.tokens), 1);
    const u32 section_units = 2 * shape.sharing_units;
    // Between two and four tiles for each block are left to even out the end.
    const u32 pairs = tile::greater(units * tiles / 2 / blocks, 1U) - 1;
    const u32 sections = 2 * pairs * blocks / tiles / section_units;
    return {tiles, section_units, sections, units - sections * section_units, pairs};
  }

  /// What block `block` of `blocks` does in its turn `round`.
  [[nodiscard]] TilePlace place(u32 round, u32 block, u32 blocks) const {
    const u32 section_pairs = section_units / 2 * tiles_per_unit;
    if (round < 2 * pairs_per_block) {
      const u32 pair = snake(round / 2, block, blocks);
      const u32 section = tile::lesser(pair / section_pairs, sections_before_last);
      const u32 units = section < sections_before_last ? section_units : last_units;
      const u32 dear = pair - section * section_pairs;
      return place_in_section(section * section_units, units,
                              round % 2 ? units * tiles_per_unit - 1 - dear : dear);
    }
    const u32 taken = pairs_per_block * blocks - sections_before_last * section_pairs;
    const u32 index = taken + snake(round - 2 * pairs_per_block, block, blocks);
    if (index + taken >= last_units * tiles_per_unit) return {-1, 0};
    return place_in_section(sections_before_last * section_units, last_units, index);
  }
};

/// What the order needs to know of a sequence.
struct TileExtent {
  /// Rows to write, and the lengths of the scores.
  i32 written_rows, rows, columns;
};

inline TileExtent extent_of(const Sequence& sequence) {
  return {sequence.rows(), sequence.q_length, sequence.kv_length};
}

/// Makes a sequence's sections as large as L2 allows, and nearly equal.
inline u32 units_in_section(const TileShape& shape, i32 columns) {
  const i32 heads = shape.units / shape.sharing_units;
  const i32 fitting = tile::greater(shape.section_rows / tile::greater(columns, 1), 1);
  return tile::ceil_div(heads, tile::ceil_div(heads, fitting)) * shape.sharing_units;
}

/// Tile `index` of one sequence.
inline TilePlace place_in_sequence(const TileShape& shape, u32 tiles_per_unit, u32 section_units,
                                   u32 index) {
  const u32 first_unit = index / (section_units * tiles_per_unit) * section_units;
  return place_in_section(first_unit, tile::lesser(section_units, shape.units - first_unit),
                          index - first_unit * tiles_per_unit);
}

/// For equal lengths under a mask plan: tiles are claimed as from a table, but need none.
struct ClaimedOrder {
  u32 sequences, tiles_per_unit, section_units;
};

/// One line of the table that orders a batch whose lengths are on the device.
template <class Description>
struct TableEntry {
  Description sequence;
  u32 tiles_per_unit, section_units;
  /// Tiles up to and including this sequence's.
  u32 tile_end;

  void divide(const TileShape& shape) {
    const TileExtent extent = extent_of(sequence);
    section_units = units_in_section(shape, extent.columns);
    tiles_per_unit = tile::ceil_div(extent.written_rows, shape.tokens);
  }

  /// `index` counts through the table, and is below `tile_end`.
  [[nodiscard]] TilePlace place(const TileShape& shape, u32 index) const {
    const u32 tiles = shape.units * tiles_per_unit;
    const u32 within = index - (tile_end - tiles);
    // Only nonsense offsets, whose tiles overflow the count, can put the index outside the entry.
    if (within >= tiles) return {-1, 0};
    return place_in_sequence(shape, tiles_per_unit, section_units, within);
  }
};

/// In the workspace. The sequences with the dearest tiles come first.
template <class Description>
struct SequenceTable {
  i32* claimed_tiles;
  TableEntry<Description>* entries;
  i32 count;
};

/// How a kernel finds its tiles: by `dense` with `fixed` or `claimed`, or where lengths are on the
/// device by `table`. A padded batch of few tiles spares that launch, and is dense with `lengths`.
template <class Description>
struct TileOrder {
  Band band;
  TileShape shape;
  FixedOrder fixed;
  /// Batch entry 1, whose starts are the batch strides.
  Description dense;
  SequenceTable<Description> table;
  ClaimedOrder claimed;
  TileCuts cuts;
  /// If not 0, the size of a dense batch whose units are counted with the batch innermost.
  u32 inner_batch;
  /// Of the scores' rows and columns. Either may be absent.
  IndexArray lengths[2];
};

/// Batch entry `batch` of a dense batch, from entry 1.
inline Sequence dense_entry(Sequence s, i32 batch) {
  s.q_start *= batch;
  s.k_start *= batch;
  s.v_start *= batch;
  s.output_start *= batch;
  s.lse_start *= batch;
  s.batch = batch;
  return s;
}

inline void shorten(Sequence& s, const IndexArray (&lengths)[2]) {
  s.q_length = length_within(lengths[0], s.batch, s.q_length);
  s.kv_length = length_within(lengths[1], s.batch, s.kv_length);
}

/// One for each launch that may claim from a table.
inline constexpr int kTableCounters = 2;
inline constexpr int kTableThreads = 512;
inline constexpr int kTableSharedBytes = 4 * (kTableThreads + 32);

}  // namespace treadle::attention
