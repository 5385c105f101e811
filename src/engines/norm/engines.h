#pragma once

#include "codegen/row_chain.h"
#include "engines/engine.h"

namespace treadle::engines {

extern const ChainEngine kCudaChain, kCpuChain;

}  // namespace treadle::engines
