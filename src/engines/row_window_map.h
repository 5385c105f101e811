#pragma once

#include "graph/attention.h"
#include "runtime/tensor_map.h"
#include "tile/row_window.h"
#include "tile/tile_layout.h"

namespace treadle::engines {

/// The host's side of tile/row_window.h, for a 16-bit (batch, head, row, column) tensor.
/// One of float32 is counted in 16 bits too, and is loaded as TF32, with columns of 32 bits.
class RowWindowMap {
 public:
  RowWindowMap(const graph::SequenceOperand& tensor, tile::RowWindow window, int packed_heads,
               int row_bytes = tile::kPanelRowBytes);

  /// `data` must be readable even if the tensor is empty.
  void encode(const void* data, tile::TensorMap& map) const { map_.place_at(data, map); }

  [[nodiscard]] int box_rows() const { return box_rows_; }

 private:
  runtime::PreparedTensorMap map_;
  int box_rows_;
};

}  // namespace treadle::engines
