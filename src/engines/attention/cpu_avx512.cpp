#ifdef __x86_64__
#define TREADLE_VECTOR_BYTES 64
#include "engines/attention/cpu_forward.h"
#include "engines/attention/cpu_gradients.h"

namespace treadle::engines::cpu {

const AttentionKernels kAvx512Attention = {attend, differentiate};

}  // namespace treadle::engines::cpu
#endif
