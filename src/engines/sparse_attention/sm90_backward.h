#pragma once

#include <vector>

#include "attention_sparse/backward_parameters.h"
#include "runtime/kernel.h"

namespace treadle::engines::sm90 {

/// Those for the statistics, the terms, dQ, dKV and, if `for_sinks`, dSink.
std::vector<runtime::KernelRequest> sparse_backward_kernels(
    const attention::sparse_backward::Config& config, bool for_sinks);

}  // namespace treadle::engines::sm90
