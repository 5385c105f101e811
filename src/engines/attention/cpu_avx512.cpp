#ifdef __x86_64__
#define TREADLE_VECTOR_BYTES 64
#include "engines/attention/cpu_forward.h"

namespace treadle::engines::cpu {

void attend_avx512(const AttentionTask& task) { attend(task); }

}  // namespace treadle::engines::cpu
#endif
