// Scores of keys, their gradients and selected attention, through the real compiler.
#include <gtest/gtest.h>

#include "engines/selection/engines.h"
#include "shipped.h"

namespace treadle::engines {
namespace {

using enum DataType;
using enum graph::Selection::Role;
using Form = graph::Selection::Form;

/// The kernels depend on the types of the operands, and not on their dims.
void check(Form form, DataType type, int heads, int size,
           std::initializer_list<graph::Selection::Role> floats) {
  graph::SelectionProblem problem;
  problem.form = form;
  problem.batch = problem.sequences = problem.groups = 1;
  problem.queries = problem.keys = 4096;
  problem.heads = heads;
  problem.size = problem.value_size = size;
  problem.operands[kQ] = problem.operands[kK] = graph::Operand{0, type, {}, {}};
  for (const auto role : floats) problem.operands[role].emplace();
  for (const runtime::KernelRequest& request : selection_requests(problem)) {
    // The others use no tensor cores, and few registers.
    if (request.shared_bytes == 0 && !shipped::wants_more_kernels()) continue;
    shipped::expect_no_faults(request.source.text, request.source);
  }
}

TEST(ShippedSelectionKernels, CompileWithoutFaults) {
  check(Form::kScores, kFloat8E4M3, 64, 128, {kWeights, kKDescale});
  check(Form::kAttentionBackward, kBFloat16, 16, 128, {kGradient});
  if (!shipped::wants_more_kernels()) return;
  check(Form::kAttention, kBFloat16, 16, 128, {});
  for (const int heads : {16, 32, 64}) {
    check(Form::kScores, kBFloat16, heads, 128, {kWeights});
    check(Form::kScores, kBFloat16, heads, 128, {kLse});
    check(Form::kScoresBackward, kBFloat16, heads, 128, {kWeights, kGradient});
    check(Form::kScoresBackward, kBFloat16, heads, 128, {kWeights, kGradient, kIndices});
  }
  check(Form::kScores, kBFloat16, 128, 576, {kLse, kIndices});
}

}  // namespace
}  // namespace treadle::engines
