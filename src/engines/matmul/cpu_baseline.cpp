#include "engines/matmul/cpu_kernel.h"

namespace treadle::engines::cpu {

const BlockKernel kBaselineBlock = multiply_block;

}  // namespace treadle::engines::cpu
