#include "graph/delta_rule_node.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "graph/results.h"
#include "support/text.h"

namespace treadle::graph {
namespace {

using std::int64_t;
using support::refuse;
using Dims = std::vector<int64_t>;

constexpr std::array kRowMajor = {0, 1, 2, 3};

std::vector<TensorUse> tensors_of(const DeltaRuleInputs& inputs, const DeltaRuleOptions& options) {
  const DecayActivation activation = options.decay_activation.value_or(DecayActivation{});
  return {{"q", inputs.q},
          {"k", inputs.k},
          {"v", inputs.v},
          {"beta", inputs.beta},
          {"decay", inputs.decay},
          {"write", inputs.write},
          {"initial_state", inputs.initial_state},
          {"offsets", inputs.offsets},
          {"a_log", activation.a_log},
          {"dt_bias", activation.dt_bias},
          {"state_slots", options.state_slots}};
}

Operand float_operand(const Argument& argument) {
  const DataType type = argument.spec.type;
  if (!is_float(type) || type == DataType::kFloat64) {
    refuse(argument.label, " has type ", name_of(type),
           "; it must be float16, bfloat16 or float32");
  }
  return dense_operand(argument);
}

void require_type(const Argument& argument, DataType type, const char* whose) {
  if (argument.spec.type == type) return;
  refuse(argument.label, " has type ", name_of(argument.spec.type), "; it must be ", name_of(type),
         whose);
}

void require_dims(const Argument& argument, const Dims& dims, const char* names) {
  if (argument.spec.dims == dims) return;
  refuse(argument.label, " has dims ", argument.spec.dims, "; it needs ", names, " = ", dims);
}

Operand rows_operand(const Argument& argument) {
  const Dims& dims = argument.spec.dims;
  if (dims.size() != 4 || dims[2] == 0 || dims[3] == 0) {
    refuse(argument.label, " has dims ", dims,
           "; it needs (batch, tokens, heads, size), with a head and a column at least");
  }
  for (const int64_t dim : dims) {
    if (dim >= kDimLimit) refuse(argument.label, " has dims ", dims, "; each must be below 2^30");
  }
  return float_operand(argument);
}

Operand with_channel_axis(Operand operand, std::size_t rank) {
  operand.dims.resize(rank, 1);
  operand.strides.resize(rank, 0);
  return operand;
}

Operand gate_operand(const Argument& gate, const Dims& per_head, int64_t channels) {
  Dims per_channel = per_head;
  per_channel.push_back(channels);
  if (gate.spec.dims != per_head && gate.spec.dims != per_channel) {
    refuse(gate.label, " has dims ", gate.spec.dims, "; it needs ", per_head,
           " for each value head, or ", per_channel, " for each channel");
  }
  return with_channel_axis(float_operand(gate), 4);
}

/// Between the caller's dims of a state and the problem's, either way.
Dims oriented(Dims values, const DeltaRuleOptions& options) {
  if (options.transposed_states) std::swap(values[2], values[3]);
  return values;
}

Dims state_dims(const DeltaRule& rule, int64_t count, const DeltaRuleOptions& options) {
  return oriented({count, rule.value_heads(), rule.key_size(), rule.value_size()}, options);
}

Operand state_operand(const Argument& state, const DeltaRule& rule, int64_t count,
                      const DeltaRuleOptions& options) {
  require_type(state, DataType::kFloat32, "");
  require_dims(state, state_dims(rule, count, options),
               options.transposed_states ? "(N, HV, V, K)" : "(N, HV, K, V)");
  const Operand given = dense_operand(state);
  return {given.id, given.type, oriented(given.dims, options), oriented(given.strides, options)};
}

void resolve_rows(const DeltaRuleInputs& inputs, TensorTable& tensors, DeltaRule& rule) {
  const Argument k = argument_of(tensors, inputs.k, "k");
  const Argument v = argument_of(tensors, inputs.v, "v");
  rule.q = rows_operand(argument_of(tensors, inputs.q, "q"));
  rule.k = rows_operand(k);
  rule.v = rows_operand(v);
  require_type(k, rule.q.type, ", as q is");
  require_type(v, rule.q.type, ", as q is");
  const int64_t batch = rule.q.dims[0];
  const int64_t rows = rule.tokens() * rule.updates;
  require_dims(k, {batch, rows, rule.key_heads(), rule.key_size()},
               "(B, T x updates_per_token, H, K)");
  require_dims(v, {batch, rows, rule.value_heads(), rule.value_size()},
               "(B, T x updates_per_token, HV, V)");
  if (rule.value_heads() % rule.key_heads() != 0) {
    refuse(v.label, " has ", rule.value_heads(), " heads; it needs a multiple of the ",
           rule.key_heads(), " of q and k");
  }
  if (!inputs.offsets) return;
  const Argument offsets = argument_of(tensors, *inputs.offsets, "offsets");
  rule.offsets = index_operand(offsets);
  const Dims& dims = offsets.spec.dims;
  if (dims.size() != 1 || dims[0] == 0 || dims[0] >= kDimLimit) {
    refuse(offsets.label, " has dims ", dims, "; it needs (sequences + 1), below 2^30");
  }
  if (batch != 1) refuse("q has the batch size ", batch, "; with offsets it must be 1");
}

void resolve_gates(const DeltaRuleInputs& inputs, TensorTable& tensors, DeltaRule& rule) {
  const Dims per_update = {rule.v.dims[0], rule.v.dims[1], rule.value_heads()};
  rule.beta = gate_operand(argument_of(tensors, inputs.beta, "beta"), per_update, rule.key_size());
  if (inputs.write) {
    rule.write =
        gate_operand(argument_of(tensors, *inputs.write, "write"), per_update, rule.value_size());
  } else if (rule.beta.dims[3] > 1) {
    refuse("beta has a value for each channel of k, so it cannot gate v too; give a write gate");
  }
  if (inputs.decay) {
    rule.decay = gate_operand(argument_of(tensors, *inputs.decay, "decay"),
                              {rule.q.dims[0], rule.tokens(), rule.value_heads()}, rule.key_size());
  }
}

void resolve_activation(const DecayActivation& activation, TensorTable& tensors, DeltaRule& rule) {
  if (!rule.decay) refuse("decay_activation is given without decay; give both, or neither");
  rule.decay_form = activation.lower_bound ? DecayForm::kBoundedSigmoid : DecayForm::kSoftplus;
  if (const auto bound = activation.lower_bound) {
    if (!std::isfinite(*bound) || *bound >= 0) {
      refuse("lower_bound is ", *bound, "; it must be finite and negative");
    }
    rule.lower_bound = *bound;
  }
  if (activation.a_log) {
    const Argument a_log = argument_of(tensors, *activation.a_log, "a_log");
    require_dims(a_log, {rule.value_heads()}, "(HV)");
    rule.a_log = float_operand(a_log);
  }
  if (activation.dt_bias) {
    const Argument bias = argument_of(tensors, *activation.dt_bias, "dt_bias");
    if (tensors[rule.decay->id].spec.dims.size() == 4) {
      require_dims(bias, {rule.value_heads(), rule.key_size()}, "(HV, K)");
    } else {
      require_dims(bias, {rule.value_heads()}, "(HV)");
    }
    rule.dt_bias = with_channel_axis(float_operand(bias), 2);
  }
}

void resolve(const DeltaRuleInputs& inputs, const DeltaRuleOptions& options, TensorTable& tensors,
             DeltaRule& rule) {
  if (options.updates_per_token < 1) {
    refuse("updates_per_token is ", options.updates_per_token, "; it must be at least 1");
  }
  if (options.scale && !std::isfinite(*options.scale)) {
    refuse("scale is ", *options.scale, "; it must be finite");
  }
  if (options.state_slots && !options.update_state) {
    refuse("state_slots is given without update_state; slots are for an update in place");
  }
  rule.updates = options.updates_per_token;
  rule.normalizes_qk = options.normalize_qk;
  rule.beta_activation = options.beta_activation;
  rule.is_batch_invariant = options.batch_invariant;
  resolve_rows(inputs, tensors, rule);
  resolve_gates(inputs, tensors, rule);
  if (options.decay_activation) resolve_activation(*options.decay_activation, tensors, rule);
  rule.scale = options.scale.value_or(static_cast<float>(1 / std::sqrt(rule.key_size())));
  if (!inputs.initial_state) return;
  const Argument state = argument_of(tensors, *inputs.initial_state, "initial_state");
  const bool is_pool = options.state_slots && !state.spec.dims.empty();
  rule.initial_state =
      state_operand(state, rule, is_pool ? state.spec.dims[0] : rule.sequences(), options);
}

void resolve_update(const DeltaRuleNode& node, TensorTable& tensors, DeltaRuleProblem& problem) {
  if (!node.inputs.initial_state) refuse("update_state needs an initial_state to write over");
  const Argument state = argument_of(tensors, *node.inputs.initial_state, "initial_state");
  if (tensors[state.id].storage != Storage::kInput) {
    refuse(state.label, " is a result; it is written in place, so it must be an input");
  }
  for (const auto& [role, tensor] : tensors_of(node.inputs, node.options)) {
    if (tensor && tensor->id == state.id && role != state.label.role) {
      refuse(state.label, " is also ", role, "; it is written, so it must be a tensor of its own");
    }
  }
  check_writable(state.label, state.spec);
  problem.final_state = problem.initial_state;
  if (const auto slots = node.options.state_slots) {
    problem.state_slots = index_vector(argument_of(tensors, *slots, "state_slots"),
                                       problem.sequences(), "the sequences' number of");
  }
}

Argument describe_dense(TensorTable& tensors, Tensor result, std::string_view role, DataType type,
                        Dims dims) {
  const OutputLayout& layout = tensors[result.id].layout;
  if (layout.ragged) refuse(Label{role, layout.name}, " is ragged; it must be a dense tensor");
  return describe_result(tensors, result, role, type, std::move(dims), layout, kRowMajor);
}

Dims output_dims(const DeltaRule& rule) {
  return {rule.q.dims[0], rule.tokens(), rule.value_heads(), rule.value_size()};
}

void add_use(std::vector<OperandUse>& uses, std::string_view role,
             const std::optional<Operand>& operand) {
  if (operand) uses.push_back({role, &*operand});
}

std::vector<OperandUse> inputs_of(const DeltaRule& rule) {
  std::vector<OperandUse> uses = {
      {"q", &rule.q}, {"k", &rule.k}, {"v", &rule.v}, {"beta", &rule.beta}};
  add_use(uses, "decay", rule.decay);
  add_use(uses, "write", rule.write);
  add_use(uses, "initial_state", rule.initial_state);
  add_use(uses, "a_log", rule.a_log);
  add_use(uses, "dt_bias", rule.dt_bias);
  add_use(uses, "offsets", rule.offsets);
  return uses;
}

}  // namespace

DeltaRuleNode add_delta_rule(TensorTable& tensors, const DeltaRuleInputs& inputs,
                             const DeltaRuleOptions& options) {
  mark_as_read(tensors, tensors_of(inputs, options));
  DeltaRuleResult result = {.output = add_result(tensors), .final_state = std::nullopt};
  if (!options.update_state) result.final_state = add_result(tensors);
  return {inputs, options, result};
}

DeltaRuleBackwardNode add_delta_rule_backward(TensorTable& tensors, const DeltaRuleInputs& inputs,
                                              const DeltaRuleResultGradients& given,
                                              const DeltaRuleOptions& options) {
  std::vector<TensorUse> uses = tensors_of(inputs, options);
  uses.push_back({"the output's gradient", given.output});
  uses.push_back({"the final state's gradient", given.final_state});
  mark_as_read(tensors, uses);
  const auto result_for = [&tensors](const std::optional<Tensor>& input) {
    return input ? std::optional(add_result(tensors)) : std::nullopt;
  };
  const DecayActivation activation = options.decay_activation.value_or(DecayActivation{});
  return {inputs,
          given,
          options,
          {add_result(tensors), add_result(tensors), add_result(tensors), add_result(tensors),
           result_for(inputs.decay), result_for(inputs.write), result_for(inputs.initial_state),
           result_for(activation.a_log), result_for(activation.dt_bias)}};
}

std::vector<Tensor> results_of(const DeltaRuleNode& node) {
  const auto& state = node.result.final_state ? node.result.final_state : node.inputs.initial_state;
  if (!state) return {node.result.output};
  return {node.result.output, *state};
}

std::vector<Tensor> results_of(const DeltaRuleBackwardNode& node) {
  const DeltaRuleGradients& all = node.result;
  std::vector results = {all.q, all.k, all.v, all.beta};
  for (const auto& result : {all.decay, all.write, all.initial_state, all.a_log, all.dt_bias}) {
    if (result) results.push_back(*result);
  }
  return results;
}

DeltaRuleProblem validate(const DeltaRuleNode& node, TensorTable& tensors) {
  DeltaRuleProblem problem;
  resolve(node.inputs, node.options, tensors, problem);
  const Argument output =
      describe_dense(tensors, node.result.output, "output", problem.v.type, output_dims(problem));
  if (tensors[output.id].is_needed()) problem.output = dense_operand(output);
  if (!node.result.final_state) {
    resolve_update(node, tensors, problem);
    return problem;
  }
  const int64_t count = problem.sequences();
  const Argument state =
      describe_dense(tensors, *node.result.final_state, "final_state", DataType::kFloat32,
                     state_dims(problem, count, node.options));
  if (tensors[state.id].is_needed()) {
    problem.final_state = state_operand(state, problem, count, node.options);
  }
  return problem;
}

DeltaRuleBackwardProblem validate(const DeltaRuleBackwardNode& node, TensorTable& tensors) {
  if (node.options.update_state) {
    refuse("update_state is set, but the backward pass needs the initial state; unset it");
  }
  DeltaRuleBackwardProblem problem;
  resolve(node.inputs, node.options, tensors, problem);
  const Argument output = argument_of(tensors, node.given.output, "the output's gradient");
  require_type(output, problem.v.type, ", as v is");
  require_dims(output, output_dims(problem), "(B, T, HV, V)");
  problem.output_gradient = dense_operand(output);
  if (const auto state = node.given.final_state) {
    problem.final_state_gradient =
        state_operand(argument_of(tensors, *state, "the final state's gradient"), problem,
                      problem.sequences(), node.options);
  }

  const auto like = [&tensors](const Operand& input, Tensor result, std::string_view role) {
    return describe_dense(tensors, result, role, input.type, tensors[input.id].spec.dims);
  };
  const auto gradient = [&](const Operand& input, Tensor result, std::string_view role) {
    return with_channel_axis(dense_operand(like(input, result, role)), input.dims.size());
  };
  const DeltaRuleGradients& results = node.result;
  DeltaRuleOperands& all = problem.gradients;
  all.q = gradient(problem.q, results.q, "q's gradient");
  all.k = gradient(problem.k, results.k, "k's gradient");
  all.v = gradient(problem.v, results.v, "v's gradient");
  all.beta = gradient(problem.beta, results.beta, "beta's gradient");
  if (problem.decay) all.decay = gradient(*problem.decay, *results.decay, "decay's gradient");
  if (problem.write) all.write = gradient(*problem.write, *results.write, "write's gradient");
  if (problem.a_log) all.a_log = gradient(*problem.a_log, *results.a_log, "a_log's gradient");
  if (problem.dt_bias) {
    all.dt_bias = gradient(*problem.dt_bias, *results.dt_bias, "dt_bias's gradient");
  }
  if (problem.initial_state) {
    all.initial_state = state_operand(
        like(*problem.initial_state, *results.initial_state, "initial_state's gradient"), problem,
        problem.sequences(), node.options);
    const std::array<std::optional<Tensor>, 8> others = {
        results.q,     results.k,     results.v,     results.beta,
        results.decay, results.write, results.a_log, results.dt_bias};
    problem.needs_only_state = std::ranges::none_of(
        others, [&](const auto& other) { return other && tensors[other->id].is_needed(); });
  }
  return problem;
}

std::vector<OperandUse> operands_of(const DeltaRuleProblem& problem) {
  std::vector<OperandUse> uses = inputs_of(problem);
  add_use(uses, "state_slots", problem.state_slots);
  add_use(uses, "output", problem.output);
  if (!problem.updates_state()) add_use(uses, "final_state", problem.final_state);
  return uses;
}

std::vector<OperandUse> operands_of(const DeltaRuleBackwardProblem& problem) {
  std::vector<OperandUse> uses = inputs_of(problem);
  const DeltaRuleOperands& all = problem.gradients;
  uses.insert(uses.end(), {{"the output's gradient", &problem.output_gradient},
                           {"q's gradient", &all.q},
                           {"k's gradient", &all.k},
                           {"v's gradient", &all.v},
                           {"beta's gradient", &all.beta}});
  add_use(uses, "the final state's gradient", problem.final_state_gradient);
  add_use(uses, "decay's gradient", all.decay);
  add_use(uses, "write's gradient", all.write);
  add_use(uses, "initial_state's gradient", all.initial_state);
  add_use(uses, "a_log's gradient", all.a_log);
  add_use(uses, "dt_bias's gradient", all.dt_bias);
  return uses;
}

std::vector<const Operand*> updated_by(const DeltaRuleProblem& problem) {
  if (!problem.updates_state()) return {};
  return {&*problem.initial_state};
}

}  // namespace treadle::graph
