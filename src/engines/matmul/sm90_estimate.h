// A model of how long the Hopper matmul takes with a tiling.
#pragma once

#include "engines/matmul/sm90_operands.h"
#include "engines/matmul/sm90_tiles.h"

namespace treadle::engines::sm90 {

/// Of clusters. The host does not know the groups' sizes, so it takes them to be spread evenly from
/// half their mean to one and a half times it.
struct ExpectedTiles {
  /// That are not empty, and their sizes. The depth counts 16 bits.
  double matrices, m, depth;
  /// In each of those.
  double rows, columns;
};
ExpectedTiles expect_tiles(const graph::MatmulProblem& problem, const matmul::Config& config);

/// In nanoseconds.
double estimate(const graph::MatmulProblem& problem, const Sides& sides, const Tiling& tiling,
                int sm_count);

}  // namespace treadle::engines::sm90
