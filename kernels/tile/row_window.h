// A tensor map that reaches any run of rows, cut off at any length.
//
// TMA clips at a tensor's bounds, but a packed or padded sequence ends earlier, and what follows
// may be NaN or another sequence's result. So the map's row dimension is just one box long, its
// base lies one box before the tensor, and two more dimensions add a 64-bit offset. Starting at row
// `box - n` then leaves exactly n rows in bounds. The dimensions are:
//
//   columns, heads packed into a tile, rows, 16-byte steps, 4 GiB steps
#pragma once

#include "tile/scalars.h"

namespace treadle::tile {

inline constexpr int kFineStepBytes = 16;
inline constexpr int kFineStepBits = 28;

/// The host's description of such a map.
struct RowWindow {
  /// In 16-bit elements.
  i64 row_stride;
  i32 box_rows;
};

}  // namespace treadle::tile
