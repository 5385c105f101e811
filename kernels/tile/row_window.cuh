// Copies between shared tiles and the maps of row_window.h.
#pragma once

#include "tile/ptx/tma.cuh"
#include "tile/row_window.h"
#include "tile/tile_layout.h"

namespace treadle::tile {

/// Calls `copy(coordinates, shared address)` for each panel of `tile`.
template <class Tile, class Copy>
__forceinline__ void for_each_panel(const RowBox& box, Tile tile, Copy copy) {
#pragma unroll
  for (int panel = 0; panel < Tile::kPanels; ++panel) {
    const int at[5] = {panel * kPanelColumns, 0, box.row, box.fine, box.coarse};
    copy(at, tile.panel(panel));
  }
}

}  // namespace treadle::tile
