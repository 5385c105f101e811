#pragma once

#include <cstdint>

#include "graph/attention.h"
#include "runtime/tensor_map.h"
#include "tile/row_window.h"

namespace treadle::engines {

/// The host's side of tile/row_window.h, for a 16-bit (batch, head, row, column) tensor.
class RowWindowMap {
 public:
  RowWindowMap(const graph::SequenceOperand& tensor, tile::RowWindow window, int packed_heads);

  void encode(const void* data, tile::TensorMap& map) const;

 private:
  runtime::TensorMapSpec spec_;
  std::uint64_t box_bytes_;
};

}  // namespace treadle::engines
