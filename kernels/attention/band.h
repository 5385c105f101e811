// Which columns of the scores a row sees, by position alone. Rows are queries and columns keys,
// except in the backward pass over keys, which mirrors the band and swaps the two.
#pragma once

#include "attention/sequence.h"
#include "tile/scalars.h"

namespace treadle::attention {

/// Sequence extents stay below half of this, so the sums below fit 32 bits.
inline constexpr i32 kUnbounded = 1 << 30;

struct Band {
  /// Columns on each side of the diagonal, at most `kUnbounded`.
  i32 left, right;
  bool bottom_right;
};

/// What a tile's rows see.
struct ColumnRange {
  i32 begin, end;
};

/// The band within one sequence.
struct Visibility {
  i32 rows, columns;
  /// The column on the diagonal of row 0.
  i32 diagonal;

  static Visibility of(const Band& band, i32 rows, i32 columns) {
    return {rows, columns, band.bottom_right ? columns - rows : 0};
  }

  /// `row` sees the columns from `begin` up to `end`; none if `end` is not the greater.
  [[nodiscard]] i32 begin(const Band& band, i32 row) const {
    return tile::greater(row + diagonal - band.left, 0);
  }
  [[nodiscard]] i32 end(const Band& band, i32 row) const {
    return tile::clamp(row + diagonal + band.right + 1, 0, columns);
  }

  /// What at least one of `count` rows from `first` sees.
  [[nodiscard]] ColumnRange any(const Band& band, i32 first, i32 count) const {
    if (first >= rows) return {};
    return {begin(band, first), end(band, tile::lesser(first + count, rows) - 1)};
  }

  /// What every real one of them sees. The end is negative if none is real.
  [[nodiscard]] ColumnRange all(const Band& band, i32 first, i32 count) const {
    if (first >= rows) return {0, -1};
    return {begin(band, tile::lesser(first + count, rows) - 1), end(band, first)};
  }
};

/// Where the last of the blocks that cover `range` starts. An empty range has one block too.
inline i32 last_block(const ColumnRange& range, i32 block) {
  return range.begin + tile::greater(range.end - range.begin - 1, 0) / block * block;
}

}  // namespace treadle::attention
