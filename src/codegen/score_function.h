// A score function and its gradient as an expression.
#pragma once

#include <optional>

#include "codegen/expression.h"
#include "graph/attention.h"

namespace treadle::codegen {

/// The numbers of the expression's inputs.
inline constexpr int kScoreInput = 0;
inline constexpr int kGradientInput = 1;
/// Batch entry, head, query and key, as int32.
inline constexpr int kFirstPosition = 2;
inline constexpr int kFirstTensor = kFirstPosition + 4;
inline constexpr int kFirstHostScalar = kFirstTensor + graph::kMostScoreTensors;

enum class ScorePart { kResult = 1, kGradient = 2, kBoth = 3 };

/// Its results are the new score, the gradient at the old one, or both in that order. The gradient
/// means nothing where the new score is -inf.
Expression score_expression(const graph::AttentionProblem& problem, ScorePart part);

/// A term that is `kept` where `mask` equals `keeps_where`, and -inf elsewhere.
struct MaskedScore {
  int kept, mask;
  bool keeps_where;
};
std::optional<MaskedScore> as_masked(const Expression& expression, int term);

}  // namespace treadle::codegen
