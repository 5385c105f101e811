// Divides a score function between the host and a kernel, which does as little as it can.
//
// The host computes whatever is the same for every score, constants included, so other numbers need
// no other kernel. Such factors and divisors are gathered into one, starting with the attention's
// scale, and the outermost is left to the multiplication that follows the function anyway.
#pragma once

#include <vector>

#include "attention/function_parameters.h"
#include "codegen/score_function.h"

namespace treadle::codegen {

struct HoistedScore {
  attention::FunctionConfig config = {};
  /// Of the host scalars, numbered from 0. Gives what the kernel's score lacks, what its gradient
  /// lacks, and then the kernel's uniform inputs.
  Expression host;
  /// Of the raw score. Gives the score, and with `Kept::kSlope` the slope.
  Expression forward;
  /// With `Kept::kRawScore`, gives the gradient.
  Expression backward;
};

/// For a problem with float32 scores.
HoistedScore hoist_score_function(const graph::AttentionProblem& problem, bool with_gradient);

/// A bit for each. That of the batch is always set, so that a batch of 1 needs no other kernel.
int varying_axes(const graph::Operand& tensor);

/// By term: whether it is a number made of positions and tensors that is then rounded or compared.
/// The last bit of those can decide a mask or a bucket.
std::vector<bool> exact_terms(const Expression& expression);

}  // namespace treadle::codegen
