// The delta rule token by token, on any GPU: decode, and all that the chunked kernels decline.
#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "engines/delta_rule/cuda_kernels.h"
#include "engines/delta_rule/cuda_operands.h"
#include "engines/delta_rule/engines.h"
#include "engines/delta_rule/margins.h"
#include "runtime/device.h"
#include "support/text.h"

namespace treadle::engines {
namespace {

using graph::DeltaRule;
using graph::DeltaRuleBackwardProblem;
using graph::DeltaRuleProblem;
using graph::Operand;
using recurrent::Config;
using recurrent::StateVectors;
using recurrent::View;
using std::int64_t;
using stepwise::batch_of;
using stepwise::view_of;
using support::concat;

template <class Problem>
std::optional<std::string> decline(const Problem& problem, Device device) {
  if (device.kind != Device::Kind::kCuda) return "it needs tensors on a CUDA device";
  if (std::max(problem.key_size(), problem.value_size()) > recurrent::kLargestHead) {
    return concat("the head sizes are ", problem.key_size(), " and ", problem.value_size(),
                  "; neither may exceed ", recurrent::kLargestHead);
  }
  // A head takes up to 32 blocks, and a step one.
  if (problem.sequences() * problem.value_heads() >= 1 << 26 ||
      problem.v.dims[0] * problem.v.dims[1] >= int64_t{1} << 31) {
    return concat("v has dims ", problem.v.dims, " in ", problem.sequences(),
                  " sequences; they must have fewer than 2^26 heads and 2^31 rows in all");
  }
  return std::nullopt;
}

recurrent::Views views_of(const graph::DeltaRuleOperands& all, const Execution& execution) {
  return {view_of(all.q, execution),
          view_of(all.k, execution),
          view_of(all.v, execution),
          view_of(all.beta, execution),
          view_of(all.decay, execution),
          view_of(all.write, execution),
          view_of(all.initial_state, execution),
          view_of(all.a_log, execution, 2),
          view_of(all.dt_bias, execution, 2)};
}

recurrent::Inputs inputs_of(const DeltaRule& rule, const Execution& execution) {
  return {views_of(rule, execution),
          batch_of(rule, execution),
          rule.value_heads(),
          rule.value_heads() / rule.key_heads(),
          rule.scale,
          rule.lower_bound};
}

/// What the two passes share.
template <class Problem>
class Recurrent : public Executable {
 public:
  Recurrent(Problem problem, Device device, const Knobs& knobs)
      : problem_(std::move(problem)), config_(stepwise::config_of(problem_, knobs)) {
    constexpr bool kIsForward = std::is_same_v<Problem, DeltaRuleProblem>;
    kernel_ = &runtime::load_kernel(
        stepwise::source_of(config_, kIsForward, runtime::device_facts(device.index).capability),
        kIsForward ? forward_shared_bytes(config_) : backward_shared_bytes(config_), device.index);
  }

  [[nodiscard]] int alignment(const Operand& operand) const override {
    const bool in_vectors =
        config_.state_vectors != StateVectors::kNone && stepwise::is_state(problem_, operand);
    return in_vectors ? 16 : size_of(operand.type);
  }

 protected:
  [[nodiscard]] const Problem& problem() const { return problem_; }
  [[nodiscard]] const Config& config() const { return config_; }

  /// One for each slab of every state, when a warp holds the axis of `along` whole.
  [[nodiscard]] int64_t slab_blocks(int along, int across) const {
    return problem_.sequences() * problem_.value_heads() *
           tile::ceil_div(across, config_.warps * recurrent::warp_width(along));
  }

  void launch(int64_t blocks, const void* parameters, const Execution& execution) const {
    if (blocks == 0) return;
    kernel_->launch({.blocks = static_cast<unsigned>(blocks),
                     .threads = static_cast<unsigned>(config_.warps * recurrent::kWarpThreads)},
                    parameters, execution.stream);
  }

 private:
  Problem problem_;
  Config config_;
  const runtime::Kernel* kernel_;
};

class RecurrentForward final : public Recurrent<DeltaRuleProblem> {
 public:
  using Recurrent::Recurrent;

  void run(const Execution& execution) const override {
    const DeltaRuleProblem& rule = problem();
    const recurrent::ForwardParameters parameters = {
        inputs_of(rule, execution), view_of(rule.output, execution),
        view_of(rule.final_state, execution), bind_integers(rule.state_slots, execution),
        rule.state_slots ? rule.initial_state->dims[0] : 0};
    launch(slab_blocks(config().keys, config().values), &parameters, execution);
  }
};

class RecurrentBackward final : public Recurrent<DeltaRuleBackwardProblem> {
 public:
  using Recurrent::Recurrent;

  [[nodiscard]] std::size_t workspace_bytes() const override {
    recurrent::BackwardParameters parameters = {};
    return place_workspace(parameters, nullptr);
  }

  void run(const Execution& execution) const override {
    using recurrent::Phase;
    const DeltaRuleBackwardProblem& rule = problem();
    recurrent::BackwardParameters parameters = {};
    parameters.inputs = inputs_of(rule, execution);
    parameters.d_output = view_of(rule.output_gradient, execution);
    parameters.d_final_state = view_of(rule.final_state_gradient, execution);
    parameters.gradients = views_of(rule.gradients, execution);
    parameters.batch_size = static_cast<int>(rule.v.dims[0]);
    place_workspace(parameters, static_cast<std::byte*>(execution.workspace));
    const auto run_phase = [&](Phase phase, int64_t blocks) {
      parameters.phase = phase;
      launch(blocks, &parameters, execution);
    };
    run_phase(Phase::kColumns, 2 * slab_blocks(config().keys, config().values));
    run_phase(Phase::kRows, slab_blocks(config().values, config().keys));
    run_phase(Phase::kInputs, rule.v.dims[0] * rule.v.dims[1]);
    if (!rule.a_log && !rule.dt_bias) return;
    run_phase(Phase::kTotals, int64_t{rule.value_heads()} * (config().decay_channels + 1));
  }

 private:
  /// Returns the bytes that it takes.
  std::size_t place_workspace(recurrent::BackwardParameters& parameters, std::byte* memory) const {
    const DeltaRuleBackwardProblem& rule = problem();
    const int64_t heads = rule.value_heads();
    const int64_t keys = rule.key_size();
    const int64_t values = rule.value_size();
    const int64_t steps = rule.v.dims[1];
    int64_t used = 0;
    const auto take = [&](int64_t floats) {
      void* taken = memory == nullptr ? nullptr : memory + used;
      used += tile::round_up<int64_t>(4 * floats, 16);
      return taken;
    };
    const auto rows_of = [&](int64_t size) {
      return View{take(rule.v.dims[0] * steps * heads * size),
                  {steps * heads * size, heads * size, size, 1}};
    };
    parameters.update = rows_of(values);
    parameters.d_update = rows_of(values);
    parameters.d_q = rows_of(keys);
    parameters.d_k = rows_of(keys);
    parameters.d_erased = rows_of(keys);
    if (rule.decay) {
      parameters.d_decay = rows_of(keys);
      parameters.d_a_log = rows_of(1);
      const int64_t count = rule.v.dims[0] * steps / recurrent::kCheckpointSteps + rule.sequences();
      parameters.checkpoints = {take(count * heads * keys * values),
                                {heads * keys * values, keys * values, values, 1}};
    }
    return used;
  }
};

template <class Pass, class Problem>
std::unique_ptr<Executable> build(const Problem& problem, Device device, const Knobs& knobs) {
  return with_margins_zeroed(problem, device, std::make_unique<Pass>(problem, device, knobs));
}

std::vector<Knobs> offer(const DeltaRuleProblem& /*problem*/, Device /*device*/) {
  return {{}, {{"warps", 8}}, {{"warps", 2}}};
}

}  // namespace

const DeltaRuleEngine kCudaDeltaRule = {
    .name = "cuda", .decline = decline, .build = build<RecurrentForward>, .offer = offer};
const DeltaRuleBackwardEngine kCudaDeltaRuleBackward = {
    .name = "cuda", .decline = decline, .build = build<RecurrentBackward>};

}  // namespace treadle::engines
