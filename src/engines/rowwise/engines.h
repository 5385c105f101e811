// The engines of append and merge.
#pragma once

#include "engines/engine.h"

namespace treadle::engines {

extern const AppendEngine kCpuAppend;
extern const MergeEngine kCpuMerge;

}  // namespace treadle::engines
