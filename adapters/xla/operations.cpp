// The operations that a request can name. A backward pass takes the inputs and options of its
// forward pass, `x_cotangent` for a result x, and gives `grad_x` for an input x.
#include <limits>

#include "treadle/error.h"
#include "xla/description.h"

namespace treadle::xla {
namespace {

constexpr Order kBshd = Order::kRowsBeforeHeads;

AttentionOptions attention_options(Description& call) {
  AttentionOptions options = {.scale = call.request.number("scale"),
                              .causal = call.request.flag("is_causal"),
                              .diagonal = Diagonal::kTopLeft,
                              .window_left = call.request.integer("window_left"),
                              .window_right = call.request.integer("window_right"),
                              .q_lengths = call.optional_input("query_seq_lengths"),
                              .kv_lengths = call.optional_input("key_value_seq_lengths"),
                              .bias = call.optional_input("bias")};
  const auto mask = call.optional_input("mask");
  if (!options.bias) {
    options.bias = mask;
  } else if (mask) {
    // Merged into the bias, a mask of (B, 1, 1, S) and a bias of (1, N, T, S) would fill memory.
    Graph& graph = call.graph;
    const Tensor hidden = graph.constant(-std::numeric_limits<double>::infinity());
    options.score_function = {graph.pointwise(Pointwise::kSelect, {graph.score(), hidden, *mask})};
  }
  return options;
}

void add_attention(Description& call, bool is_backward) {
  const Tensor q = call.input("query", kBshd);
  const Tensor k = call.input("key", kBshd);
  const Tensor v = call.input("value", kBshd);
  const AttentionOptions options = attention_options(call);
  const bool deterministic = call.request.flag("deterministic");
  if (!is_backward) {
    const AttentionResult result = call.graph.attention(q, k, v, options);
    call.offer("out", result.output, kBshd);
    call.offer("lse", result.lse);
    return;
  }
  const AttentionGradients gradients =
      call.graph.attention_backward({.q = q,
                                     .k = k,
                                     .v = v,
                                     .output = call.input("out", kBshd),
                                     .lse = call.input("lse"),
                                     .output_gradient = call.input("out_cotangent", kBshd),
                                     .lse_gradient = call.optional_input("lse_cotangent"),
                                     .deterministic = deterministic},
                                    options);
  call.offer("grad_query", gradients.q, kBshd);
  call.offer("grad_key", gradients.k, kBshd);
  call.offer("grad_value", gradients.v, kBshd);
  call.offer("grad_bias", gradients.bias);
}

DeltaRuleOptions delta_rule_options(Description& call) {
  Request& request = call.request;
  const std::int64_t updates = request.integer("updates_per_token").value_or(1);
  if (updates < 1 || updates >= 1 << 30) {
    throw InvalidArgument("updates_per_token is " + std::to_string(updates) +
                          ", but must be from 1 to 2^30 - 1");
  }
  DeltaRuleOptions options = {.scale = request.number("scale"),
                              .updates_per_token = static_cast<int>(updates),
                              .normalize_qk = request.flag("normalize_qk"),
                              .beta_activation = static_cast<BetaActivation>(request.choice(
                                  "beta_activation", {"none", "sigmoid", "doubled_sigmoid"})),
                              .transposed_states = request.flag("transposed_states"),
                              .batch_invariant = request.flag("batch_invariant")};
  const int form = request.choice("decay_activation", {"none", "softplus", "sigmoid"});
  const std::optional<float> bound = request.number("lower_bound");
  if (bound.has_value() != (form == 2)) {
    throw InvalidArgument("lower_bound must be given exactly if decay_activation is 'sigmoid'");
  }
  if (form != 0) {
    options.decay_activation = {call.optional_input("a_log"), call.optional_input("dt_bias"),
                                bound};
  } else if (call.find("a_log") != nullptr || call.find("dt_bias") != nullptr) {
    throw InvalidArgument(
        "a_log or dt_bias is given, but decay_activation is 'none', which takes neither");
  }
  return options;
}

void add_delta_rule(Description& call, bool is_backward) {
  const DeltaRuleInputs inputs = {.q = call.input("q"),
                                  .k = call.input("k"),
                                  .v = call.input("v"),
                                  .beta = call.input("beta"),
                                  .decay = call.optional_input("decay"),
                                  .write = call.optional_input("write"),
                                  .initial_state = call.optional_input("initial_state"),
                                  .offsets = call.optional_input("offsets")};
  const DeltaRuleOptions options = delta_rule_options(call);
  if (!is_backward) {
    const DeltaRuleResult result = call.graph.delta_rule(inputs, options);
    call.offer("out", result.output);
    call.offer("state", result.final_state);
    return;
  }
  const DeltaRuleGradients gradients = call.graph.delta_rule_backward(
      inputs, {call.input("out_cotangent"), call.optional_input("state_cotangent")}, options);
  call.offer("grad_q", gradients.q);
  call.offer("grad_k", gradients.k);
  call.offer("grad_v", gradients.v);
  call.offer("grad_beta", gradients.beta);
  call.offer("grad_decay", gradients.decay);
  call.offer("grad_write", gradients.write);
  call.offer("grad_initial_state", gradients.initial_state);
  call.offer("grad_a_log", gradients.a_log);
  call.offer("grad_dt_bias", gradients.dt_bias);
}

void add_norm_forward(Description& call, bool subtract_mean, double epsilon) {
  Tensor total = call.input("x");
  if (const auto residual = call.optional_input("residual")) {
    total =
        call.graph.pointwise(Pointwise::kAdd, {total, *residual}, {call.find("residual")->type});
    call.offer("total", total);
  }
  const NormResult result = call.graph.norm(total, {.subtract_mean = subtract_mean,
                                                    .scale = call.optional_input("weight"),
                                                    .bias = call.optional_input("bias"),
                                                    .epsilon = epsilon,
                                                    .type = call.find("x")->type});
  call.offer("out", result.output);
  call.offer("mean", result.statistics->mean);
  call.offer("inv_std", result.statistics->inv_std);
}

/// `total`, the sum of x and the residual, takes the place of both.
void add_norm_backward(Description& call, bool subtract_mean) {
  const std::string x = call.find("total") != nullptr ? "total" : "x";
  const NormBackwardInputs inputs = {
      .grad_output = call.input("out_cotangent"),
      .x = call.input(x),
      .statistics = {subtract_mean ? std::optional(call.input("mean")) : std::nullopt,
                     call.input("inv_std")},
      .scale = call.optional_input("weight")};
  NormBackwardOptions options;
  if (const TensorSpec* bias = call.find("bias")) {
    options.bias_dims = bias->dims;
    options.bias_type = bias->type;
  }
  const bool adds = call.find("total_cotangent") != nullptr && call.wants("grad_total");
  if (adds) options.x_type = call.find("inv_std")->type;
  NormGradients gradients = call.graph.norm_backward(inputs, options);
  if (adds) {
    gradients.x = call.graph.pointwise(
        Pointwise::kAdd, {gradients.x, call.input("total_cotangent")}, {call.find(x)->type});
  }
  call.offer("grad_" + x, gradients.x);
  call.offer("grad_weight", gradients.scale);
  call.offer("grad_bias", gradients.bias);
}

void add_norm(Description& call, bool is_backward, bool subtract_mean) {
  const double epsilon = call.request.number("eps").value_or(1e-5);
  if (is_backward) return add_norm_backward(call, subtract_mean);
  add_norm_forward(call, subtract_mean, epsilon);
}

}  // namespace

void add_operation(Description& call) {
  constexpr std::string_view kSuffix = "_backward";
  std::string_view name = call.request.operation;
  const bool is_backward = name.ends_with(kSuffix);
  if (is_backward) name.remove_suffix(kSuffix.size());
  if (name == "attention") return add_attention(call, is_backward);
  if (name == "delta_rule") return add_delta_rule(call, is_backward);
  if (name == "layer_norm") return add_norm(call, is_backward, true);
  if (name == "rms_norm") return add_norm(call, is_backward, false);
  throw Unsupported("this release of Treadle has no operation " + call.request.operation);
}

}  // namespace treadle::xla
