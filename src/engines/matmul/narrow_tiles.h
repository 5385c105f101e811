// How the narrow kernel shares out a problem.
#pragma once

#include <cstdint>
#include <vector>

#include "graph/matmul_node.h"
#include "matmul_narrow/config.h"
#include "treadle/plan.h"

namespace treadle::engines {

struct NarrowTiling {
  narrow::Config config;
  int parts = 1;
  /// Estimated, in cycles.
  double time = 0;

  [[nodiscard]] int cluster() const { return config.is_joined ? parts : 1; }
  [[nodiscard]] Knobs knobs() const;
};

/// The fastest first. A has 16 bits.
std::vector<NarrowTiling> rank_narrow_tilings(const graph::MatmulProblem& problem, int sm_count);

/// The best that agrees with the knobs, which it removes.
NarrowTiling choose_narrow_tiling(const graph::MatmulProblem& problem, int sm_count, Knobs& knobs);

}  // namespace treadle::engines
