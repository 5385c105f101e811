// A thread's sums of a tile.
#pragma once

#include "matmul/config.h"
#include "tile/either.h"

namespace treadle::matmul {

using tile::Either;

/// Each block of rows is laid out as a tile::Accumulator.
template <Config kConfig>
using Sums =
    Either<kConfig.is_integer(), tile::i32, float>[kConfig.row_blocks][kConfig.columns / 2];

}  // namespace treadle::matmul
