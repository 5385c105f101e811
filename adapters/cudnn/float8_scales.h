// The scales and amaxes of sdpa_fp8 and sdpa_mxfp8. Reading does nothing for any other attention.
#pragma once

#include "lowering.h"

namespace treadle::cudnn {

/// In a forward pass this also sets the output's type.
void read_float8_scales(Lowering& lowering, AttentionOptions& options);
/// This also sets the gradients' type.
void read_float8_scales(Lowering& lowering, AttentionBackwardInputs& inputs);

void define_amaxes(Lowering& lowering, const AttentionResult& result);
void define_amaxes(Lowering& lowering, const AttentionGradients& gradients);

}  // namespace treadle::cudnn
