#include "engines/delta_rule/cuda_kernels.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "engines/kernel_text.h"
#include "engines/knobs.h"
#include "support/text.h"

namespace treadle::engines::stepwise {
namespace {

using graph::DeltaRule;
using graph::DeltaRuleBackwardProblem;
using graph::DeltaRuleProblem;
using graph::Operand;
using recurrent::Config;
using recurrent::StateVectors;
using recurrent::Type;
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

Config config_for(const DeltaRule& problem, const States& states, Knobs knobs) {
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
          .state_vectors = vectors_of(states, problem),
          .has_dense_rows = has_dense_rows(problem)};
}
static_assert(static_cast<int>(BetaActivation::kDoubledSigmoid) == 2 &&
              static_cast<int>(graph::DecayForm::kSoftplus) ==
                  static_cast<int>(recurrent::DecayForm::kSoftplus));

bool is_among(const States& states, const Operand& operand) {
  return std::ranges::any_of(
      states, [&](const auto* state) { return *state && (*state)->id == operand.id; });
}

}  // namespace

Config config_of(const DeltaRuleProblem& problem, const Knobs& knobs) {
  return config_for(problem, states_of(problem), knobs);
}
Config config_of(const DeltaRuleBackwardProblem& problem, const Knobs& knobs) {
  return config_for(problem, states_of(problem), knobs);
}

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

bool is_state(const DeltaRuleProblem& problem, const Operand& operand) {
  return is_among(states_of(problem), operand);
}
bool is_state(const DeltaRuleBackwardProblem& problem, const Operand& operand) {
  return is_among(states_of(problem), operand);
}

}  // namespace treadle::engines::stepwise
