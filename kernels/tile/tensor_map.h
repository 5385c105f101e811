#pragma once

#include "tile/scalars.h"

namespace treadle::tile {

/// The driver's opaque TMA descriptor. It reaches a kernel inside a `__grid_constant__` parameter.
struct alignas(128) TensorMap {
  u64 words[16];
};

}  // namespace treadle::tile
