// Which backward kernels serve a problem. No length enters the choice, so none causes a compile.
#pragma once

#include <vector>

#include "attention/backward_config.h"
#include "engines/attention/sm90_score_function.h"
#include "graph/attention.h"
#include "runtime/kernel.h"
#include "treadle/plan.h"

namespace treadle::engines::sm90 {

attention::ScoreConfig backward_score_config(const graph::AttentionBackwardProblem& problem);

/// The pass by queries, the pass by keys and, if it may be used, a single pass that replaces both.
/// Applies and removes the knobs it knows.
std::vector<attention::BackwardConfig> choose_passes(const graph::AttentionBackwardProblem& problem,
                                                     Knobs& knobs);

runtime::KernelRequest pass_kernel(const attention::BackwardConfig& config,
                                   const ScoreFunction& function = {});

enum class BackwardHelper {
  kTables,
  kStatistics,
  kParts,
  kQuerySums,
  kSinks,
  kBias,
  kClearing,
  kCutSums
};
/// How a single pass leaves the columns of its sums of dQ.
enum class QuerySumsOrder { kSm90, kSm80, kSm80Fours };

/// The helpers serve the sm80 engine too.
struct HelperTarget {
  int capability = 90;
  bool float32 = false;
  QuerySumsOrder sums = QuerySumsOrder::kSm90;
};

runtime::KernelRequest helper_kernel(BackwardHelper helper, const HelperTarget& target = {});

}  // namespace treadle::engines::sm90
