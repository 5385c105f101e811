#pragma once

#include "engines/engine.h"

namespace treadle::engines {

extern const AttentionEngine kCpuAttention;

}  // namespace treadle::engines
