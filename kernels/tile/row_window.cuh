// Copies between shared tiles and the maps of row_window.h.
#pragma once

#include "tile/ptx/tma.cuh"
#include "tile/row_window.h"
#include "tile/tile_layout.h"

namespace treadle::tile {

/// One box of rows, of which only some exist.
struct RowBox {
  int row, fine, coarse;

  /// The box whose first row is row `first` of the `length` rows that begin at element `start`.
  __forceinline__ RowBox(const RowWindow& window, i64 start, int first, int length) {
    const int rows = clamp(length - first, 0, window.box_rows);
    const u64 end = static_cast<u64>(start + (first + rows) * window.row_stride);
    const u64 steps = end / (kFineStepBytes / 2);
    row = window.box_rows - rows;
    fine = static_cast<int>(steps % (1U << kFineStepBits));
    coarse = static_cast<int>(steps >> kFineStepBits);
  }

  /// Calls `copy(coordinates, shared address)` for each panel of `tile`.
  template <class Tile, class Copy>
  __forceinline__ void for_each_panel(Tile tile, Copy copy) const {
#pragma unroll
    for (int panel = 0; panel < Tile::kPanels; ++panel) {
      const int at[5] = {panel * kPanelColumns, 0, row, fine, coarse};
      copy(at, tile.panel(panel));
    }
  }
};

}  // namespace treadle::tile
