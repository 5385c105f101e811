// A score function and its gradient as an expression.
#pragma once

#include <optional>

#include "attention/function_parameters.h"
#include "codegen/expression.h"
#include "graph/attention.h"

namespace treadle::codegen {

// The numbers of the expression's inputs. Its uniforms are the host scalars.
using attention::kFirstPosition, attention::kFirstTensor, attention::kFirstUniform;
using attention::kGradientInput, attention::kScoreInput;
static_assert(attention::kMostTensors == graph::kMostScoreTensors);

enum class ScorePart { kResult = 1, kGradient = 2, kBoth = 3 };

/// Its results are the new score, the gradient at the old one, or both in that order. Beside the
/// score, the gradient means nothing where the one that arrives is 0; alone, it is 0 there.
Expression score_expression(const graph::AttentionProblem& problem, ScorePart part);

/// A term that is `kept` where `mask` equals `keeps_where`, and -inf elsewhere.
struct MaskedScore {
  int kept, mask;
  bool keeps_where;
};
std::optional<MaskedScore> as_masked(const Expression& expression, int term);

}  // namespace treadle::codegen
