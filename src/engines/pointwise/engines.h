#pragma once

#include "codegen/region.h"
#include "engines/engine.h"

namespace treadle::engines {

extern const RegionEngine kCudaRegion, kCpuRegion;

}  // namespace treadle::engines
