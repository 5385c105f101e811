#pragma once

#include "engines/engine.h"

namespace treadle::engines {

extern const AttentionBackwardEngine kSm90WideBackward;

}  // namespace treadle::engines
