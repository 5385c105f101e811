// Dropout from the caller's mask, which multiplies the weights after the softmax. No kernel does
// that, so the logarithm of the factors becomes a bias, and a second pass undoes its effect on the
// softmax's sum.
#pragma once

#include "lowering.h"

namespace treadle::cudnn {

/// The logarithm of the mask times its scale, if the current node has a mask.
std::optional<Tensor> read_dropout_factors(Lowering& lowering);

/// `lse` is that of attention with `options` alone.
Tensor output_with_factors(Lowering& lowering, AttentionOptions options, Tensor log_factors,
                           Tensor lse);

AttentionGradients gradients_with_factors(Lowering& lowering, const AttentionBackwardInputs& inputs,
                                          const AttentionOptions& options, Tensor log_factors);

}  // namespace treadle::cudnn
