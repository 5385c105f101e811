// What runs ahead of the FP8 forward kernel: clearing the amaxes, and perhaps transposing V.
#pragma once

#include "attention/forward_config.h"
#include "engines/engine.h"
#include "runtime/kernel.h"

namespace treadle::engines::sm90 {

/// The forward kernel, after the other where that is needed. Takes its knobs out of `knobs`.
std::unique_ptr<Executable> build_prepared(const graph::AttentionProblem& problem,
                                           const attention::ForwardConfig& config, int device,
                                           Knobs& knobs);

runtime::KernelSource prepare_source();

}  // namespace treadle::engines::sm90
