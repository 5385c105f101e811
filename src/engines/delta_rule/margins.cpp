#include "engines/delta_rule/margins.h"

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "engines/delta_rule/cuda_operands.h"
#include "engines/kernel_text.h"
#include "runtime/device.h"
#include "support/text.h"

namespace treadle::engines {
namespace {

using graph::DeltaRule;
using graph::DeltaRuleBackwardProblem;
using graph::DeltaRuleProblem;
using graph::Operand;
using std::int64_t;
using stepwise::batch_of;
using stepwise::view_of;
using support::concat;

class MarginsZeroed final : public Executable {
 public:
  MarginsZeroed(DeltaRule rule, std::vector<Operand> results, Device device,
                std::unique_ptr<Executable> work)
      : rule_(std::move(rule)), results_(std::move(results)), work_(std::move(work)) {
    const auto& facts = runtime::device_facts(device.index);
    blocks_ = static_cast<unsigned>(std::min<int64_t>(rule_.tokens(), facts.sm_count));
    const KernelText text = {.entry = "treadle_delta_rule_margins",
                             .header = "delta_rule_recurrent/margins.cuh",
                             .name_space = "treadle::recurrent",
                             .parameter_type = "MarginParameters",
                             .launch_bounds = concat(kThreads),
                             .body = "zero_margins(parameters);"};
    kernel_ = &runtime::load_kernel(portable_source(text, facts.capability), 0, device.index);
  }

  [[nodiscard]] std::size_t workspace_bytes() const override { return work_->workspace_bytes(); }
  [[nodiscard]] int alignment(const Operand& operand) const override {
    return work_->alignment(operand);
  }

  void run(const Execution& execution) const override {
    work_->run(execution);
    recurrent::MarginParameters parameters = {batch_of(rule_, execution), {}, 0};
    for (const Operand& result : results_) {
      parameters.results[parameters.count++] = {
          view_of(result, execution), static_cast<int>(result.dims[1] / rule_.tokens()),
          static_cast<int>(result.dims[2]), static_cast<int>(result.dims[3]), size_of(result.type)};
    }
    kernel_->launch({.blocks = blocks_, .threads = kThreads}, &parameters, execution.stream);
  }

 private:
  static constexpr unsigned kThreads = recurrent::kMarginWarps * recurrent::kWarpThreads;

  DeltaRule rule_;
  std::vector<Operand> results_;
  std::unique_ptr<Executable> work_;
  unsigned blocks_;
  const runtime::Kernel* kernel_;
};

}  // namespace

std::unique_ptr<Executable> with_margins_zeroed(const DeltaRuleProblem& problem, Device device,
                                                std::unique_ptr<Executable> work) {
  if (!problem.offsets || problem.tokens() == 0 || !problem.output) return work;
  return std::make_unique<MarginsZeroed>(problem, std::vector{*problem.output}, device,
                                         std::move(work));
}

std::unique_ptr<Executable> with_margins_zeroed(const DeltaRuleBackwardProblem& problem,
                                                Device device, std::unique_ptr<Executable> work) {
  if (!problem.offsets || problem.tokens() == 0 || problem.needs_only_state) return work;
  const graph::DeltaRuleOperands& all = problem.gradients;
  std::vector results = {all.q, all.k, all.v, all.beta};
  if (all.decay) results.push_back(*all.decay);
  if (all.write) results.push_back(*all.write);
  return std::make_unique<MarginsZeroed>(problem, std::move(results), device, std::move(work));
}

}  // namespace treadle::engines
