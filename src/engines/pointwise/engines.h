#pragma once

#include "codegen/region.h"
#include "engines/engine.h"

namespace treadle::engines {

extern const RegionEngine kCpuRegion;

}  // namespace treadle::engines
