#pragma once

#include "engines/engine.h"

namespace treadle::engines {

extern const AttentionEngine kSm90WideAttention;

}  // namespace treadle::engines
