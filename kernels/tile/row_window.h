// A tensor map that reaches any run of rows, cut off at any length.
//
// TMA clips at a tensor's bounds, but a packed or padded sequence ends earlier, and what follows
// may be NaN or another sequence's result. So the map's row dimension is just one box long, and two
// more dimensions add a 64-bit offset. Starting at row `box - n`, with the offset moved back as
// far, leaves exactly n rows in bounds. The dimensions are:
//
//   columns, heads packed into a tile, rows, 16-byte steps, 16 GiB steps
//
// A negative offset wraps around 2^64. Moving the base back instead would fault: a load of rows
// that are out of bounds still touches memory at the base.
#pragma once

#include "tile/scalars.h"

namespace treadle::tile {

inline constexpr int kFineStepBytes = 16;
/// Steps in each of the two offset dimensions.
inline constexpr u64 kOffsetSteps = u64{1} << 30;

struct RowWindow {
  /// In 16-bit elements.
  i64 row_stride;
  i32 box_rows;
};

/// The last three coordinates of one box of rows, of which only some exist.
struct RowBox {
  i32 row, fine, coarse;
};

/// The box whose first row is row `first` of the `length` rows that begin at element `start`.
inline RowBox row_box(const RowWindow& window, i64 start, i32 first, i32 length) {
  const i32 missing = window.box_rows - clamp(length - first, 0, window.box_rows);
  const u64 steps =
      static_cast<u64>(start + (first - missing) * window.row_stride) * 2 / kFineStepBytes;
  return {missing, static_cast<i32>(steps % kOffsetSteps), static_cast<i32>(steps / kOffsetSteps)};
}

}  // namespace treadle::tile
