#include "engines/cpu/batches.h"

namespace treadle::engines::cpu {

const BatchKernels kBaselineBatches = {operation_for, reader_for, writer_for};

}  // namespace treadle::engines::cpu
