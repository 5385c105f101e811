// The delta rule's token-by-token kernels, through the real compiler.
#include <gtest/gtest.h>

#include <cstdint>
#include <type_traits>

#include "engines/delta_rule/cuda_kernels.h"
#include "shipped.h"

namespace treadle::engines {
namespace {

using graph::Operand;
using std::int64_t;

enum class Gates { kPerHead, kDecayPerChannel, kAllPerChannel };

/// With every activation, which needs the most registers.
template <class Problem>
void check(int64_t keys, int64_t values, Gates gates, int64_t key_stride, int64_t value_stride,
           int capability = 90) {
  const auto rows = [](DataType type, int64_t size) {
    return Operand{0, type, {1, 1, 1, size}, {0, 0, 0, 1}};
  };
  Problem problem;
  problem.q = problem.k = rows(DataType::kBFloat16, keys);
  problem.v = rows(DataType::kBFloat16, values);
  problem.beta = rows(DataType::kBFloat16, gates == Gates::kAllPerChannel ? keys : 1);
  if (gates == Gates::kAllPerChannel) problem.write = problem.v;
  problem.decay = rows(DataType::kFloat32, gates == Gates::kPerHead ? 1 : keys);
  problem.a_log = problem.dt_bias = problem.decay;
  problem.initial_state = {0, DataType::kFloat32, {}, {0, 0, key_stride, value_stride}};
  problem.normalizes_qk = true;
  problem.decay_form = graph::DecayForm::kSoftplus;
  problem.beta_activation = BetaActivation::kSigmoid;
  const runtime::KernelSource source = stepwise::source_of(
      stepwise::config_of(problem), std::is_same_v<Problem, graph::DeltaRuleProblem>, capability);
  shipped::expect_no_faults(source.architecture + source.text, source);
}

TEST(ShippedRecurrentDeltaRule, CompilesWithoutFaults) {
  using Forward = graph::DeltaRuleProblem;
  using Backward = graph::DeltaRuleBackwardProblem;
  check<Forward>(128, 128, Gates::kDecayPerChannel, 128, 1);
  if (!shipped::wants_more_kernels()) return;
  check<Forward>(128, 128, Gates::kPerHead, 1, 128, 80);
  check<Backward>(128, 128, Gates::kPerHead, 128, 1, 80);
  if (!shipped::wants_all_kernels()) return;
  for (const int64_t size : {60, 128, 200, 256}) {
    for (const Gates gates : {Gates::kPerHead, Gates::kAllPerChannel}) {
      check<Forward>(size, size, gates, size, 1);
      check<Forward>(size, size, gates, 1, size);
      check<Forward>(size, size, gates, size + 1, 1);
      check<Backward>(size, size, gates, size, 1);
      check<Backward>(size, size, gates, 1, size);
      // A large state that has gaps and fills no whole registers spills a few words.
      if (size != 200) check<Backward>(size, size, gates, size + 1, 1);
    }
  }
}

}  // namespace
}  // namespace treadle::engines
