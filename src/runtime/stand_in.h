// The GPU of `treadle cache warm`, which is not there. Plans for it compile their kernels as usual,
// and launch nothing.
#pragma once

#include "runtime/driver.h"

namespace treadle::runtime {

/// Whether this process was started by `treadle cache warm`.
bool has_stand_in();

Driver stand_in_driver();

}  // namespace treadle::runtime
