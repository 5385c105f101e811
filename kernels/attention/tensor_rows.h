#pragma once

#include "attention/sequence.h"
#include "tile/row_window.h"

namespace treadle::attention {

/// How a tensor's rows lie within one sequence, in elements.
struct TensorRows {
  i64 head_stride;
  tile::RowWindow window;

  [[nodiscard]] i64 offset(i32 head, i32 row) const {
    return head * head_stride + row * window.row_stride;
  }
};

/// Where a row's maximum and its sum of exponentials go, at the offsets of LSE. Either may be null.
struct TermArrays {
  float *max, *sum;
};

}  // namespace treadle::attention
