// The delta rule token by token, on any GPU: decode, and all that the chunked kernels decline.
#include "engines/delta_rule/cuda.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "delta_rule_recurrent/parameters.h"
#include "engines/kernel_text.h"
#include "engines/knobs.h"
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
using recurrent::Type;
using recurrent::View;
using std::int64_t;
using support::concat;

/// With 128 registers a thread, four such blocks share an SM and hide each other's loads.
constexpr int kDefaultWarps = 4;

Type type_of(const std::optional<Operand>& operand) {
  if (!operand) return Type::kAbsent;
  if (operand->type == DataType::kFloat32) return Type::kFloat32;
  return operand->type == DataType::kFloat16 ? Type::kFloat16 : Type::kBFloat16;
}

int channels_of(const std::optional<Operand>& gate) {
  return gate ? static_cast<int>(gate->dims[3]) : 1;
}

using States = std::array<const std::optional<Operand>*, 3>;

States states_of(const DeltaRuleProblem& problem) {
  return {&problem.initial_state, &problem.final_state, &problem.final_state};
}
States states_of(const DeltaRuleBackwardProblem& problem) {
  return {&problem.initial_state, &problem.final_state_gradient, &problem.gradients.initial_state};
}

StateVectors vectors_of(const States& states, const DeltaRule& rule) {
  const auto all_have = [&](int64_t key_stride, int64_t value_stride) {
    return std::ranges::all_of(states, [&](const std::optional<Operand>* state) {
      if (!*state) return true;
      const std::vector<int64_t>& strides = (*state)->strides;
      return strides[0] % 4 == 0 && strides[1] % 4 == 0 && strides[2] == key_stride &&
             strides[3] == value_stride;
    });
  };
  if (rule.value_size() % 4 == 0 && all_have(rule.value_size(), 1)) return StateVectors::kValues;
  if (rule.key_size() % 4 == 0 && all_have(1, rule.key_size())) return StateVectors::kKeys;
  return StateVectors::kNone;
}

bool has_dense_rows(const DeltaRule& rule) {
  const std::array<std::optional<Operand>, 7> inputs = {
      rule.q, rule.k, rule.v, rule.beta, rule.decay, rule.write, rule.dt_bias};
  return std::ranges::all_of(inputs, [](const std::optional<Operand>& input) {
    return !input || input->dims.back() == 1 || input->strides.back() == 1;
  });
}

template <class Problem>
Config config_of(const Problem& problem, Knobs knobs = {}) {
  int warps = kDefaultWarps;
  take_knob(knobs, "warps", warps, 2, 8, 2);
  refuse_unknown_knobs(knobs, "cuda");
  return {.keys = problem.key_size(),
          .values = problem.value_size(),
          .warps = warps,
          .rows = type_of(problem.q),
          .beta = type_of(problem.beta),
          .decay = type_of(problem.decay),
          .write = type_of(problem.write),
          .a_log = type_of(problem.a_log),
          .dt_bias = type_of(problem.dt_bias),
          .beta_channels = channels_of(problem.beta),
          .decay_channels = channels_of(problem.decay),
          .write_channels = channels_of(problem.write),
          .normalizes = problem.normalizes_qk,
          .decay_form = static_cast<recurrent::DecayForm>(problem.decay_form),
          .beta_limit = static_cast<int>(problem.beta_activation),
          .state_vectors = vectors_of(states_of(problem), problem),
          .has_dense_rows = has_dense_rows(problem)};
}
static_assert(static_cast<int>(BetaActivation::kDoubledSigmoid) == 2 &&
              static_cast<int>(graph::DecayForm::kSoftplus) ==
                  static_cast<int>(recurrent::DecayForm::kSoftplus));

runtime::KernelSource source_of(const Config& config, bool is_forward, int capability) {
  const auto type = [](Type value) { return concat("Type(", static_cast<int>(value), ')'); };
  FieldList fields;
  fields.add("keys", config.keys).add("values", config.values).add("warps", config.warps);
  fields.add("rows", type(config.rows)).add("beta", type(config.beta));
  fields.add("decay", type(config.decay)).add("write", type(config.write));
  fields.add("a_log", type(config.a_log)).add("dt_bias", type(config.dt_bias));
  fields.add("beta_channels", config.beta_channels).add("decay_channels", config.decay_channels);
  fields.add("write_channels", config.write_channels).add("normalizes", config.normalizes);
  fields.add("decay_form", concat("DecayForm(", static_cast<int>(config.decay_form), ')'));
  fields.add("beta_limit", config.beta_limit);
  fields.add("state_vectors", concat("StateVectors(", static_cast<int>(config.state_vectors), ')'));
  fields.add("has_dense_rows", config.has_dense_rows);
  const std::string pass = is_forward ? "forward" : "backward";
  // Long or strided rows, and states without vectors, need more than 128 registers.
  const bool is_lean = is_forward && config.has_dense_rows &&
                       config.state_vectors != StateVectors::kNone &&
                       std::max(config.keys, config.values) <= 128;
  return portable_source({.entry = "treadle_delta_rule_recurrent_" + pass,
                          .header = "delta_rule_recurrent/" + pass + ".cuh",
                          .name_space = "treadle::recurrent",
                          .parameter_type = is_forward ? "ForwardParameters" : "BackwardParameters",
                          .declarations = "constexpr Config kConfig = " + fields.text() + ";",
                          .launch_bounds = concat(config.warps * recurrent::kWarpThreads, ", ",
                                                  (is_lean ? 16 : 8) / config.warps),
                          .body = pass + "<kConfig>(parameters);"},
                         capability);
}

template <class Problem>
std::optional<std::string> decline(const Problem& problem, Device device) {
  if (device.kind != Device::Kind::kCuda) return "it needs tensors on a CUDA device";
  if (const int capability = runtime::device_facts(device.index).capability; capability < 80) {
    return concat("the GPU has compute capability ", capability / 10, '.', capability % 10,
                  "; it needs 8.0 or later");
  }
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

/// `first_axis` is where the operand's first stride goes.
View view_of(const Operand& operand, const Execution& execution, int first_axis = 0) {
  View view = {execution.addresses[operand.id], {}};
  std::ranges::copy(operand.strides, view.strides + first_axis);
  return view;
}

View view_of(const std::optional<Operand>& operand, const Execution& execution,
             int first_axis = 0) {
  return operand ? view_of(*operand, execution, first_axis) : View{};
}

recurrent::Indices indices_of(const std::optional<Operand>& operand, const Execution& execution) {
  if (!operand) return {};
  return {execution.addresses[operand->id], operand->strides[0], operand->type == DataType::kInt64};
}

recurrent::Batch batch_of(const DeltaRule& rule, const Execution& execution) {
  return {indices_of(rule.offsets, execution), static_cast<int>(rule.sequences()),
          static_cast<int>(rule.tokens()), rule.updates};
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
      : problem_(std::move(problem)), config_(config_of(problem_, knobs)) {
    constexpr bool kIsForward = std::is_same_v<Problem, DeltaRuleProblem>;
    kernel_ = &runtime::load_kernel(
        source_of(config_, kIsForward, runtime::device_facts(device.index).capability),
        kIsForward ? forward_shared_bytes(config_) : backward_shared_bytes(config_), device.index);
  }

  [[nodiscard]] int alignment(const Operand& operand) const override {
    const bool is_state = std::ranges::any_of(states_of(problem_), [&](const auto* state) {
      return *state && (*state)->id == operand.id;
    });
    return is_state && config_.state_vectors != StateVectors::kNone ? 16 : size_of(operand.type);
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
        view_of(rule.final_state, execution), indices_of(rule.state_slots, execution),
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

template <class Pass, class Problem>
std::unique_ptr<Executable> build(const Problem& problem, Device device, const Knobs& knobs) {
  return with_margins_zeroed(problem, device, std::make_unique<Pass>(problem, device, knobs));
}

std::vector<Knobs> offer(const DeltaRuleProblem& /*problem*/, Device /*device*/) {
  return {{}, {{"warps", 8}}, {{"warps", 2}}};
}

}  // namespace

runtime::KernelSource cuda_source(const DeltaRuleProblem& problem, int capability) {
  return source_of(config_of(problem), true, capability);
}

runtime::KernelSource cuda_source(const DeltaRuleBackwardProblem& problem, int capability) {
  return source_of(config_of(problem), false, capability);
}

std::unique_ptr<Executable> with_margins_zeroed(const DeltaRuleProblem& problem, Device device,
                                                std::unique_ptr<Executable> work) {
  if (!problem.offsets || problem.tokens() == 0 || !problem.output) return work;
  return std::make_unique<MarginsZeroed>(problem, std::vector{*problem.output}, device,
                                         std::move(work));
}

std::unique_ptr<Executable> with_margins_zeroed(const DeltaRuleBackwardProblem& problem,
                                                Device device, std::unique_ptr<Executable> work) {
  if (!problem.offsets || problem.tokens() == 0) return work;
  const graph::DeltaRuleOperands& all = problem.gradients;
  std::vector results = {all.q, all.k, all.v, all.beta};
  if (all.decay) results.push_back(*all.decay);
  if (all.write) results.push_back(*all.write);
  return std::make_unique<MarginsZeroed>(problem, std::move(results), device, std::move(work));
}

const DeltaRuleEngine kCudaDeltaRule = {
    .name = "cuda", .decline = decline, .build = build<RecurrentForward>, .offer = offer};
const DeltaRuleBackwardEngine kCudaDeltaRuleBackward = {
    .name = "cuda", .decline = decline, .build = build<RecurrentBackward>};

}  // namespace treadle::engines
