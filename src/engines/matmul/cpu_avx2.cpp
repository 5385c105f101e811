#ifdef __x86_64__
#define TREADLE_VECTOR_BYTES 32
#include "engines/matmul/cpu_kernel.h"

namespace treadle::engines::cpu {

const BlockKernel kAvx2Block = multiply_block;

}  // namespace treadle::engines::cpu
#endif
