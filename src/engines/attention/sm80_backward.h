#pragma once

#include "engines/engine.h"

namespace treadle::engines {

extern const AttentionBackwardEngine kSm80AttentionBackward;

}  // namespace treadle::engines
