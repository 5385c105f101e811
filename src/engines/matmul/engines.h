#pragma once

#include "engines/engine.h"

namespace treadle::engines {

extern const MatmulEngine kNarrowMatmul, kSm90Matmul, kSm80Matmul, kCpuMatmul;

}  // namespace treadle::engines
