// Writes out the mask that attention's dropout applies. Shared by the host and the device.
#pragma once

#include "attention/dropout.h"

namespace treadle::dropout_mask {

using tile::i64;
using tile::u32;
using tile::u64;

struct MaskParameters {
  attention::DropoutParameters dropout;
  float* data;
  i64 dims[4], strides[4];

  [[nodiscard]] i64 rows() const { return dims[0] * dims[1] * dims[2]; }

  /// Writes every `step`th key of a row, from `first` on.
  void write_row(i64 row, i64 first, i64 step) const {
    const i64 head = row / dims[2];
    const i64 query = row % dims[2];
    const attention::DropoutRow draws = attention::dropout_row(
        static_cast<u64>(dropout.seed.at(0)), static_cast<u64>(dropout.offset.at(0)),
        static_cast<u32>(head), static_cast<u32>(query));
    float* const keys =
        data + head / dims[1] * strides[0] + head % dims[1] * strides[1] + query * strides[2];
    for (i64 key = first; key < dims[3]; key += step) {
      keys[key * strides[3]] = draws.keeps(static_cast<u32>(key), dropout.threshold) ? 1 : 0;
    }
  }
};

}  // namespace treadle::dropout_mask
