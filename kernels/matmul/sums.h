// A thread's sums of a tile.
#pragma once

#include "matmul/config.h"

namespace treadle::matmul {

template <bool kIsFirst, class First, class Second>
struct Choice {
  using Type = First;
};
template <class First, class Second>
struct Choice<false, First, Second> {
  using Type = Second;
};
template <bool kIsFirst, class First, class Second>
using Either = typename Choice<kIsFirst, First, Second>::Type;

/// Each block of rows is laid out as a tile::Accumulator.
template <Config kConfig>
using Sums =
    Either<kConfig.is_integer(), tile::i32, float>[kConfig.row_blocks][kConfig.columns / 2];

}  // namespace treadle::matmul
