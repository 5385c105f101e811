// Where tiles are too few to fill the GPU, or leave its last round part empty, some are cut along
// the columns of their scores. Each part leaves its sums in float32, in a slot of the spare
// workspace, and a second kernel puts them together.
#pragma once

#include "attention/band.h"
#include "tile/scalars.h"

namespace treadle::attention {

using tile::u32;

inline constexpr int kMostTileParts = 64;
/// A block of the second kernel, and how many fit on an SM.
inline constexpr int kCutThreads = 256;
inline constexpr int kCutBlocksPerSm = 4;

/// What a block does in one turn.
struct TileTurn {
  u32 tile;
  /// Negative if the tile is not among those cut.
  i32 slot;
};

struct TileCuts {
  /// The tiles that are cut, in the order in which all are handed out. Each has `parts` turns.
  u32 first, count;
  tile::Divisor parts;
  /// A tile whose columns give fewer parts of this many leaves its other turns blank. It is a
  /// multiple of the kernel's block.
  tile::Divisor least_columns;
  /// That block, less 1: a last block counts in full.
  i32 rounding;
  /// For equal lengths, which then take turns in place of a FixedOrder.
  u32 tiles, section_units;

  [[nodiscard]] u32 slots() const { return count * parts.value; }

  [[nodiscard]] TileTurn turn(u32 index) const {
    if (index < first) return {index, -1};
    const u32 slot = index - first;
    if (slot >= slots()) return {index - slots() + count, -1};
    return {first + parts.divide(static_cast<i32>(slot)), static_cast<i32>(slot)};
  }

  [[nodiscard]] i32 parts_of(const ColumnRange& columns) const {
    const i32 length = tile::greater(columns.end - columns.begin, 0);
    return tile::clamp<i32>(least_columns.divide(length + rounding), 1, parts.value);
  }
};

/// Part `index` of `count` nearly equal ones, which meet between blocks.
inline ColumnRange part_of(const ColumnRange& columns, u32 index, u32 count, u32 block) {
  const u32 blocks = tile::ceil_div(static_cast<u32>(columns.end - columns.begin), block);
  const auto edge = [&](u32 part) {
    return columns.begin + static_cast<i32>(blocks * part / count * block);
  };
  return {edge(index), tile::lesser(edge(index + 1), columns.end)};
}

}  // namespace treadle::attention
