// Serves FP8, MXFP8 and NVFP4 attention through the engines for wider types.
#pragma once

#include "engines/engine.h"

namespace treadle::engines {

extern const AttentionEngine kConvertedAttention;
extern const AttentionBackwardEngine kConvertedAttentionBackward;

}  // namespace treadle::engines
