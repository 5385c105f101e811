// Attention forward for every GPU since Ampere.
#pragma once

#include "engines/engine.h"

namespace treadle::engines {

extern const AttentionEngine kSm80Attention;

}  // namespace treadle::engines
