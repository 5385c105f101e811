#ifdef __x86_64__
#define TREADLE_VECTOR_BYTES 32
#include "engines/attention/cpu_forward.h"
#include "engines/attention/cpu_gradients.h"

namespace treadle::engines::cpu {

const AttentionKernels kAvx2Attention = {attend, differentiate};

}  // namespace treadle::engines::cpu
#endif
