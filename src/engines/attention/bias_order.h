// Brings the tiles of a dense batch that read the same bias together, so that it leaves DRAM once.
#pragma once

#include <algorithm>

#include "attention/tile_order.h"
#include "graph/attention.h"
#include "treadle/plan.h"

namespace treadle::engines::sm90 {

struct BiasOrder {
  /// Twice as many units run side by side. With 0 the order stays as it is.
  int units = 0;
  unsigned inner_batch = 0;

  /// Applies and removes the knob `bias_units`.
  static BiasOrder of(const graph::AttentionProblem& problem, std::int64_t l2_bytes, Knobs& knobs);

  template <class Description>
  void apply(attention::TileOrder<Description>& order) const {
    order.inner_batch = inner_batch;
    order.shape.sharing_units = std::max(order.shape.sharing_units, units);
  }
};

}  // namespace treadle::engines::sm90
