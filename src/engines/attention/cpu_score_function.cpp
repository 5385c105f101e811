#include "engines/attention/cpu_score_function.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "graph/attention_arguments.h"

namespace treadle::engines::cpu {

using codegen::kFirstPosition;
using codegen::kFirstTensor;
using codegen::kFirstUniform;

ScoreEvaluator::ScoreEvaluator(const graph::AttentionProblem& problem, codegen::ScorePart part,
                               const BatchKernels& kernels, int most_scores)
    : ScoreEvaluator(problem, codegen::score_expression(problem, part), kernels, most_scores) {}

ScoreEvaluator::ScoreEvaluator(const graph::AttentionProblem& problem,
                               const codegen::Expression& expression, const BatchKernels& kernels,
                               int most_scores)
    : program_(*problem.score_function),
      kernels_(kernels),
      evaluator_(expression, kernels, most_scores),
      score_bytes_(size_of(graph::score_type(problem))),
      most_scores_(most_scores) {
  for (const int index : expression.reach(expression.results())) {
    const codegen::Term& term = expression.terms()[index];
    if (term.op == codegen::Op::kInput) inputs_.push_back(static_cast<int>(term.detail));
  }
}

void ScoreEvaluator::prepare(std::span<void* const> addresses, std::byte* scratch) const {
  // Loops run past the last key, and a stale byte is no valid bool.
  std::memset(scratch, 0, scratch_bytes());
  evaluator_.prepare(scratch);
  for (const int input : inputs_) {
    if (input < kFirstUniform) continue;
    const graph::Operand& scalar = program_.host_scalars[input - kFirstUniform];
    kernels_.reader(scalar.type)(addresses[scalar.id], 0, most_scores_,
                                 evaluator_.input(scratch, input));
  }
}

void ScoreEvaluator::run(std::span<void* const> addresses, std::byte* scratch, const ScoreRun& run,
                         const void* scores, const void* gradients, void* results) const {
  const std::size_t bytes = std::size_t{1} * run.scores * score_bytes_;
  for (const int input : inputs_) {
    std::byte* const to = evaluator_.input(scratch, input);
    auto* const positions = reinterpret_cast<int*>(to);
    if (input < kFirstPosition) {
      std::memcpy(to, input == codegen::kScoreInput ? scores : gradients, bytes);
    } else if (input == kFirstPosition + 3) {
      std::iota(positions, positions + run.scores, run.position[3]);
    } else if (input < kFirstTensor) {
      std::fill_n(positions, run.scores, run.position[input - kFirstPosition]);
    } else if (input < kFirstUniform) {
      const graph::Operand& tensor = program_.tensors[input - kFirstTensor];
      const std::int64_t first = std::inner_product(run.position.begin(), run.position.end(),
                                                    tensor.strides.begin(), std::int64_t{0});
      const char* const from = static_cast<const char*>(addresses[tensor.id]);
      kernels_.reader(tensor.type)(from + first * size_of(tensor.type), tensor.strides[3], run.keys,
                                   to);
    }
  }
  evaluator_.run(scratch, run.scores);
  std::memcpy(results, evaluator_.result(scratch, 0), bytes);
}

}  // namespace treadle::engines::cpu
