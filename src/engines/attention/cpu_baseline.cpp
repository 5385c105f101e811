#include "engines/attention/cpu_forward.h"

namespace treadle::engines::cpu {

void attend_baseline(const AttentionTask& task) { attend(task); }

}  // namespace treadle::engines::cpu
