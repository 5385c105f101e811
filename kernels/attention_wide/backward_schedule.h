// How the backward pass for wide heads is cut into rounds, and each round into tiles.
//
// A strip is 128 queries of one head, with the blocks of 256 keys that they see. All strips lie end
// to end, by sequence, head and query. A round takes those that start within its share of that
// line, and the workspace holds one round's P and dS. So a tile of dQ is finished in one round. A
// tile of dK or dV sums over the strips of a unit of heads, and carries its sums over if a round
// ends there.
#pragma once

#include "attention/backward_parameters.h"
#include "attention_wide/backward_config.h"

namespace treadle::attention::wide_backward {

/// The keys of a strip.
struct StripKeys {
  ColumnRange seen;
  /// Where its first block starts. There is always one.
  i32 first, blocks;

  static StripKeys of(const Band& band, const Visibility& visibility, i32 strip) {
    const ColumnRange seen = visibility.any(band, strip * kTileRows, kTileRows);
    const i32 first = seen.begin / kTileRows * kTileRows;
    return {seen, first, tile::ceil_div(tile::greater(seen.end - first, 1), kBlockKeys)};
  }
};

/// A place on the line, or a length of it. Key tiles are counted once for each unit.
struct Progress {
  i32 blocks, strips, key_tiles;
};

struct SequenceEntry {
  PassSequence by_queries, by_keys;
  Progress start;
  /// Of one head.
  Progress size;
  /// Where its strips are in `Schedule::strip_starts`.
  i32 first_start;
};

/// Where a round starts. A unit that it cuts has key tiles on both sides.
struct Boundary {
  i32 blocks, strips, first_key_tile, previous_key_tiles;
  /// Counts the tiles that each launch of the round has handed out: for the scores, for the
  /// gradients, and for a run that only measures dBias's terms.
  i32 claimed[3];
};

/// The last index below `count` whose rising `value` is at most `most`.
template <class Value>
i32 last_at_most(i32 count, i32 most, Value value) {
  i32 low = 0;
  while (count > 1) {
    const i32 half = count / 2;
    if (value(low + half) <= most) low += half;
    count -= half;
  }
  return low;
}

struct StripPlace {
  const SequenceEntry* entry;
  i32 head, strip;

  [[nodiscard]] i32 index() const {
    return entry->start.strips + head * entry->size.strips + strip;
  }
};

/// The tables are in the workspace, and are written by backward_plan.cuh.
struct Schedule {
  /// One more than there are sequences. The last has only its start.
  SequenceEntry* entries;
  /// Blocks before each strip, within its head.
  i32* strip_starts;
  /// One more than there are rounds.
  Boundary* boundaries;
  i32 sequences, rounds, round_blocks;
  i32 heads, unit_heads;
  /// With queries as rows.
  Band band;

  template <i32 Progress::*kCount>
  [[nodiscard]] const SequenceEntry& entry_with(i32 index) const {
    return entries[last_at_most(sequences, index, [&](i32 i) { return entries[i].start.*kCount; })];
  }

  [[nodiscard]] StripPlace strip_at(i32 index) const {
    const SequenceEntry& entry = entry_with<&Progress::strips>(index);
    const i32 within = index - entry.start.strips;
    return {&entry, within / entry.size.strips, within % entry.size.strips};
  }

  [[nodiscard]] StripPlace strip_with(i32 block) const {
    const SequenceEntry& entry = entry_with<&Progress::blocks>(block);
    const i32 within = block - entry.start.blocks;
    const i32* const starts = strip_starts + entry.first_start;
    return {&entry, within / entry.size.blocks,
            last_at_most(entry.size.strips, within % entry.size.blocks,
                         [&](i32 i) { return starts[i]; })};
  }

  /// `strip` may be one past its head's last.
  [[nodiscard]] i32 first_block(const StripPlace& place) const {
    const SequenceEntry& entry = *place.entry;
    const i32 within = place.strip == entry.size.strips
                           ? entry.size.blocks
                           : strip_starts[entry.first_start + place.strip];
    return entry.start.blocks + place.head * entry.size.blocks + within;
  }

  [[nodiscard]] Visibility visibility(const SequenceEntry& entry) const {
    return Visibility::of(band, entry.by_queries.rows, entry.by_queries.columns);
  }

  [[nodiscard]] StripKeys keys(const StripPlace& place) const {
    return StripKeys::of(band, visibility(*place.entry), place.strip);
  }

  [[nodiscard]] Boundary boundary(i32 round) const {
    const Progress& total = entries[sequences].start;
    const i64 share = i64{round} * round_blocks;
    if (round == 0 || total.blocks == 0) return {};
    // The strip before the boundary.
    const StripPlace last =
        strip_with(static_cast<i32>(tile::lesser<i64>(share, total.blocks)) - 1);
    const SequenceEntry& entry = *last.entry;
    const i32 unit_end =
        entry.start.key_tiles + (last.head / unit_heads + 1) * entry.size.key_tiles;
    const bool ends_unit = last.strip + 1 == entry.size.strips && (last.head + 1) % unit_heads == 0;
    return {first_block({&entry, last.head, last.strip + 1}),
            last.index() + 1,
            ends_unit ? unit_end : unit_end - entry.size.key_tiles,
            unit_end,
            {}};
  }
};

/// A block of scores, and where it lies among its strip's.
struct BlockPlace {
  StripPlace strip;
  i32 block;
};

/// Strips whose blocks are taken across before along, so that they share K and V in L2.
inline constexpr i32 kStripsTogether = 8;

/// The block that is computed when `turn` blocks of the line have been. It is in the same round.
inline BlockPlace block_in_turn(const Schedule& schedule, i32 round, i32 turn) {
  StripPlace first = schedule.strip_with(turn);
  const i32 head_start = first.index() - first.strip;
  const i32 aligned = first.strip / kStripsTogether * kStripsTogether;
  const i32 end = tile::lesser(tile::lesser(aligned + kStripsTogether, first.entry->size.strips),
                               schedule.boundaries[round + 1].strips - head_start);
  first.strip = tile::greater(aligned, schedule.boundaries[round].strips - head_start);
  const auto blocks_of = [&](i32 strip) {
    return schedule.keys({first.entry, first.head, strip}).blocks;
  };
  i32 common = blocks_of(first.strip);
  for (i32 strip = first.strip + 1; strip < end; ++strip) {
    common = tile::lesser(common, blocks_of(strip));
  }
  const i32 count = end - first.strip;
  i32 rest = turn - schedule.first_block(first);
  if (rest < common * count) {
    return {{first.entry, first.head, first.strip + rest % count}, rest / count};
  }
  rest -= common * count;
  for (; rest >= blocks_of(first.strip) - common; ++first.strip) {
    rest -= blocks_of(first.strip) - common;
  }
  return {first, common + rest};
}

/// The steps of 64 queries that a tile of keys sums over, through each of its unit's heads in turn.
struct KeySteps {
  const SequenceEntry* entry;
  i32 unit, first_key;
  /// Those of one head.
  i32 first_step, each;
  /// The round's run of all of them.
  i32 begin, end, total;
  /// Whether the round has anything to do, if only to write zeros or to carry sums on.
  bool is_open;

  static KeySteps of(const Schedule& schedule, i32 round, i32 key_tile) {
    const SequenceEntry& entry = schedule.entry_with<&Progress::key_tiles>(key_tile);
    const i32 within = key_tile - entry.start.key_tiles;
    KeySteps s = {};
    s.entry = &entry;
    s.unit = within / entry.size.key_tiles;
    s.first_key = within % entry.size.key_tiles * kTileRows;
    const Band mirrored = {schedule.band.right, schedule.band.left, schedule.band.bottom_right};
    const ColumnRange queries = Visibility::of(mirrored, entry.by_keys.rows, entry.by_keys.columns)
                                    .any(mirrored, s.first_key, kTileRows);
    s.first_step = queries.begin / kStep;
    s.each = queries.end > queries.begin ? tile::ceil_div(queries.end, kStep) - s.first_step : 0;
    s.total = s.each * schedule.unit_heads;

    const i32 strips = entry.size.strips;
    const i32 unit_start = entry.start.strips + s.unit * schedule.unit_heads * strips;
    const auto steps_before = [&](const Boundary& boundary) {
      const i32 passed = tile::clamp(boundary.strips - unit_start, 0, schedule.unit_heads * strips);
      return passed / strips * s.each +
             tile::clamp(passed % strips * (kTileRows / kStep) - s.first_step, 0, s.each);
    };
    s.begin = steps_before(schedule.boundaries[round]);
    s.end = steps_before(schedule.boundaries[round + 1]);
    s.is_open = s.total == 0 ? unit_start >= schedule.boundaries[round].strips
                             : s.end > 0 && s.begin < s.total;
    return s;
  }
};

/// One of a round's tiles of gradients.
struct GradientTurn {
  bool by_keys;
  /// A strip or a key tile, counted along the whole line.
  i32 index;
  /// By keys, those of dV follow those of dK.
  i32 piece;

  /// Strips and key tiles alternate while both last, since either kind may be the dearer. Under a
  /// causal mask the last strips and the first keys cost most. The index is negative past the end.
  static GradientTurn of(const Boundary& from, const Boundary& to, i32 turn, i32 query_pieces,
                         i32 key_pieces) {
    const i32 strips = to.strips - from.strips;
    const i32 key_tiles = strips == 0 ? 0 : to.previous_key_tiles - from.first_key_tile;
    const i32 pairs = tile::lesser(strips, key_tiles);
    const i32 both = query_pieces + key_pieces;
    i32 rank = turn / both;
    i32 piece = turn % both;
    bool by_keys = piece >= query_pieces;
    if (rank >= pairs) {
      by_keys = key_tiles > strips;
      const i32 pieces = by_keys ? key_pieces : query_pieces;
      rank = pairs + (turn - pairs * both) / pieces;
      piece = (turn - pairs * both) % pieces;
    } else if (by_keys) {
      piece -= query_pieces;
    }
    if (rank >= tile::greater(strips, key_tiles)) return {false, -1, 0};
    return {by_keys, by_keys ? from.first_key_tile + rank : to.strips - 1 - rank, piece};
  }
};

}  // namespace treadle::attention::wide_backward
