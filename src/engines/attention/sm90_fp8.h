// Attention forward on Hopper's FP8 tensor cores.
#pragma once

#include "attention/forward_config.h"
#include "engines/engine.h"
#include "engines/kernel_text.h"

namespace treadle::engines {

extern const AttentionEngine kSm90Float8Attention;

namespace sm90 {

/// Takes its knobs out of `knobs`.
attention::ForwardConfig choose_float8_config(const graph::AttentionProblem& problem, Knobs& knobs);

/// `fields` are those that the 16-bit kernel has too.
runtime::KernelRequest float8_kernel(const attention::ForwardConfig& config, FieldList fields);

attention::Float8Parameters float8_parameters(const graph::AttentionProblem& problem,
                                              const Execution& execution);

}  // namespace sm90
}  // namespace treadle::engines
