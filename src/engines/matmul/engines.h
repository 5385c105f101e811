#pragma once

#include "engines/engine.h"

namespace treadle::engines {

extern const MatmulEngine kSm90Matmul, kCpuMatmul;

}  // namespace treadle::engines
