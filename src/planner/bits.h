// A graph has no type for single bits, so it packs and unpacks flags by arithmetic, in regions of
// their own. A chain can do that as it loads and stores.
#pragma once

#include "planner/chains.h"

namespace treadle::planner {

/// Lets the chain of this step take over such regions beside it, as far as it is still served. They
/// are left with nothing to write.
void absorb_bits(const graph::TensorTable& tensors, std::vector<Step>& steps, int step,
                 const ChainFilter& is_served);

}  // namespace treadle::planner
