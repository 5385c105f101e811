#ifdef __x86_64__
#define TREADLE_VECTOR_BYTES 32
#include "engines/cpu/batches.h"

namespace treadle::engines::cpu {

const BatchKernels kAvx2Batches = {operation_for, reader_for, writer_for};

}  // namespace treadle::engines::cpu
#endif
