#pragma once

#include <string>

#include "runtime/kernel.h"

namespace treadle::runtime {

/// From memory, else from disk, else compiled. Needs no GPU. The cubin lives as long as the
/// process. Threads that want one kernel wait for one compilation; different kernels compile at
/// the same time.
const std::string& cached_cubin(const KernelSource& source);

}  // namespace treadle::runtime
