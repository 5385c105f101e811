#pragma once

#include "engines/engine.h"

namespace treadle::engines {

extern const AttentionEngine kCpuAttention;
extern const AttentionBackwardEngine kCpuAttentionBackward;

}  // namespace treadle::engines
