#ifdef __x86_64__
#define TREADLE_VECTOR_BYTES 64
#include "engines/matmul/cpu_kernel.h"

namespace treadle::engines::cpu {

const BlockKernel kAvx512Block = multiply_block;

}  // namespace treadle::engines::cpu
#endif
