#pragma once

#include <optional>
#include <vector>

#include "attention_sparse/backward_parameters.h"
#include "runtime/kernel.h"

namespace treadle::engines::sm90 {

/// Those for the statistics, the terms, dQ, dKV and, if `for_sinks`, dSink. `portable` is the GPU's
/// compute capability, for the engine sm80.
std::vector<runtime::KernelRequest> sparse_backward_kernels(
    const attention::sparse_backward::Config& config, bool for_sinks,
    std::optional<int> portable = {});

}  // namespace treadle::engines::sm90
