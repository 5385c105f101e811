#include "engines/attention/cpu_forward.h"
#include "engines/attention/cpu_gradients.h"

namespace treadle::engines::cpu {

const AttentionKernels kBaselineAttention = {attend, differentiate};

}  // namespace treadle::engines::cpu
