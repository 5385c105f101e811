// Evaluates a score function, or its gradient, on one row of a block at a time.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "codegen/score_function.h"
#include "engines/cpu/evaluator.h"

namespace treadle::engines::cpu {

/// Adjacent scores of one query.
struct ScoreRun {
  /// Batch entry, head, query and first key.
  std::array<int, 4> position;
  /// The keys that exist, which may be fewer than the scores.
  int keys;
  int scores;
};

/// Immutable. Each thread brings scratch memory of its own.
class ScoreEvaluator {
 public:
  /// `part` is one of the two.
  ScoreEvaluator(const graph::AttentionProblem& problem, codegen::ScorePart part,
                 const BatchKernels& kernels, int most_scores);

  [[nodiscard]] std::size_t scratch_bytes() const { return evaluator_.scratch_bytes(); }
  /// Once for each execution is enough.
  void prepare(std::span<void* const> addresses, std::byte* scratch) const;
  /// `gradients` is null for the function itself. `results` may be either of the others.
  void run(std::span<void* const> addresses, std::byte* scratch, const ScoreRun& run,
           const void* scores, const void* gradients, void* results) const;

 private:
  ScoreEvaluator(const graph::AttentionProblem& problem, const codegen::Expression& expression,
                 const BatchKernels& kernels, int most_scores);

  graph::ScoreProgram program_;
  const BatchKernels& kernels_;
  Evaluator evaluator_;
  int score_bytes_;
  int most_scores_;
  /// The numbers of those that the result depends on.
  std::vector<int> inputs_;
};

}  // namespace treadle::engines::cpu
