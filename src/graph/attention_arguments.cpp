#include "graph/attention_arguments.h"

#include <algorithm>
#include <cmath>
#include <iterator>

#include "graph/attention_cache.h"
#include "graph/attention_precision.h"
#include "graph/mask_node.h"
#include "graph/score_function.h"
#include "support/text.h"

namespace treadle::graph {
namespace {

using support::refuse;

void check_sequence_shape(const Argument& argument) {
  const auto& dims = argument.spec.dims;
  if (dims.size() != 4) {
    refuse(argument.label, " has dims ", dims, "; it needs four: (batch, heads, length, size)");
  }
  if (dims[1] == 0 || dims[3] == 0) {
    refuse(argument.label, " has dims ", dims, "; the heads and the head size must be at least 1");
  }
  if (std::ranges::max(dims) >= kDimLimit) {
    refuse(argument.label, " has dims ", dims, "; each must be below 2^30");
  }
}

void require_same_dim(const Argument& argument, const Argument& model, int dim, const char* what) {
  if (argument.spec.dims[dim] != model.spec.dims[dim]) {
    refuse(argument.label, " has ", what, ' ', argument.spec.dims[dim], " but ", model.label,
           " has ", model.spec.dims[dim], "; they must be equal (dims ", argument.spec.dims,
           " and ", model.spec.dims, ", as batch, heads, length, size)");
  }
}

void require_same_type(const Argument& argument, const Argument& model) {
  if (argument.spec.type != model.spec.type) {
    refuse(argument.label, " has type ", name_of(argument.spec.type), " but ", model.label, " has ",
           name_of(model.spec.type), "; q, k and v must have one type, or k and v one FP8 type");
  }
}

void check_q_k_v(const Argument& q, const Argument& k, const Argument& v,
                 const AttentionOptions& options) {
  if (!is_float8(q.spec.type)) require_float(q);
  check_sequence_shape(q);
  if (is_float8(q.spec.type) || !is_float8(k.spec.type)) require_same_type(k, q);
  require_same_type(v, is_float8(k.spec.type) ? k : q);
  for (const Argument& other : {k, v}) {
    check_sequence_shape(other);
    if (q.spec.dims[1] % other.spec.dims[1] != 0) {
      refuse(other.label, " has ", other.spec.dims[1], " heads but ", q.label, " has ",
             q.spec.dims[1], "; the number of key and value heads must divide the query's");
    }
  }
  require_same_dim(k, q, 3, "head size");
  if (!options.k_page_table) require_same_dim(k, q, 0, "batch size");
  if (!options.v_page_table) require_same_dim(v, q, 0, "batch size");
  if (!options.k_page_table && !options.v_page_table) require_same_dim(v, k, 2, "length");
}

std::optional<std::int64_t> window_of(std::optional<std::int64_t> keys, const char* name) {
  if (keys && *keys < 0) {
    refuse(name, " is ", *keys, "; it must be 0 or more, or unset for no limit");
  }
  // Wider than any sequence, so it hides nothing.
  return keys && *keys >= kDimLimit ? std::nullopt : keys;
}

void resolve_scalars(const AttentionOptions& options, AttentionProblem& problem) {
  const bool wide = score_type(problem) == DataType::kFloat64;
  const char* type_name = name_of(score_type(problem));
  const auto narrowed = [wide](double value) { return wide ? value : static_cast<float>(value); };

  const std::int64_t depth = problem.qk_size() + (options.qv ? problem.v_size() : 0);
  problem.scale = options.scale.value_or(1 / std::sqrt(static_cast<double>(depth)));
  if (!std::isfinite(narrowed(problem.scale))) {
    refuse("scale is ", problem.scale, "; it must be a finite ", type_name,
           ", or unset for 1 / sqrt(head size)");
  }
  problem.softcap = options.softcap;
  if (const auto cap = options.softcap;
      cap && !(*cap > 0 && std::isfinite(narrowed(*cap)) && std::isfinite(narrowed(1 / *cap)))) {
    refuse("softcap is ", *cap, "; it must be a positive finite ", type_name,
           ", or unset for no cap");
  }
  if (options.diagonal != Diagonal::kTopLeft && options.diagonal != Diagonal::kBottomRight) {
    refuse("diagonal is ", static_cast<int>(options.diagonal),
           "; it must be kTopLeft or kBottomRight");
  }
  problem.diagonal = options.diagonal;
  problem.window_left = window_of(options.window_left, "window_left");
  problem.window_right = window_of(options.window_right, "window_right");
  if (options.causal) problem.window_right = 0;
}

Operand bias_operand(const Argument& bias, const AttentionProblem& problem) {
  if (!is_float(bias.spec.type) && bias.spec.type != DataType::kBool) {
    refuse(bias.label, " has type ", name_of(bias.spec.type), "; it must be a float type or bool");
  }
  const std::vector scores = {problem.batch(), problem.heads(), problem.q_extent(),
                              problem.kv_extent()};
  Operand operand = dense_operand(bias);
  pad_to_rank(operand, scores.size());
  if (!broadcasts_to(operand, scores)) {
    refuse(bias.label, " has dims ", bias.spec.dims, ", which do not broadcast to the scores' ",
           scores, "; each must be the same or 1");
  }
  return operand;
}

/// As (batch or 1, heads), from (heads) or from (batch or 1, heads) padded with ones.
std::optional<Operand> per_head_operand(const Argument& argument, std::int64_t batch,
                                        std::int64_t heads) {
  require_float(argument);
  Operand operand = dense_operand(argument);
  pad_to_rank(operand, 2);
  const bool fits = trim_to_rank(operand, 2) && operand.dims[1] == heads &&
                    (operand.dims[0] == 1 || operand.dims[0] == batch);
  return fits ? std::optional(std::move(operand)) : std::nullopt;
}

Operand slopes_operand(const Argument& slopes, std::int64_t batch, std::int64_t heads) {
  auto operand = per_head_operand(slopes, batch, heads);
  if (!operand) {
    refuse(slopes.label, " has dims ", slopes.spec.dims, "; it needs one slope for each query ",
           "head, as (", heads, ") or (", batch, ", ", heads, ")");
  }
  return std::move(*operand);
}

Operand sinks_operand(const Argument& sinks, std::int64_t heads) {
  const auto operand = per_head_operand(sinks, 1, heads);
  if (!operand) {
    refuse(sinks.label, " has dims ", sinks.spec.dims, "; it needs one logit for each query head, ",
           "as (", heads, ") or (1, ", heads, ", 1, 1)");
  }
  return {operand->id, operand->type, {heads}, {operand->strides[1]}};
}

/// With a probability of 0 the seed and the offset are not looked at, so they may be unset.
bool drops_weights(const AttentionOptions& options) {
  return options.dropout && options.dropout->probability != 0;
}

DropoutOperands dropout_operands(TensorTable& tensors, const Dropout& dropout) {
  if (!(dropout.probability > 0 && dropout.probability < 1)) {
    refuse("dropout is ", dropout.probability, "; the probability must be at least 0 and below 1");
  }
  return {dropout.probability, index_scalar(argument_of(tensors, dropout.seed, "dropout's seed")),
          index_scalar(argument_of(tensors, dropout.offset, "dropout's offset"))};
}

double silu_divisor_of(double divisor, const AttentionOptions& options,
                       const AttentionProblem& problem) {
  if (!(divisor > 0 && std::isfinite(divisor) && std::isfinite(static_cast<float>(1 / divisor)))) {
    refuse("silu_divisor is ", divisor, "; it must be positive and finite, or unset for a softmax");
  }
  const std::pair<const char*, bool> others[] = {
      {"bias", problem.bias.has_value()},
      {"alibi_slopes", problem.alibi_slopes.has_value()},
      {"sinks", problem.sinks.has_value()},
      {"softcap", problem.softcap.has_value()},
      {"a score function", problem.score_function.has_value()},
      {"dropout", problem.dropout.has_value()},
      {"FP8", is_float8(problem.k.type)},
      {"simulate_nvfp4", options.simulate_nvfp4},
      {"qv", options.qv.has_value()}};
  for (const auto& [name, is_used] : others) {
    if (is_used)
      throw Unsupported(support::concat("SiLU weights do not go with ", name, "; leave one out"));
  }
  return divisor;
}

}  // namespace

std::vector<TensorUse> tensors_of(Tensor q, Tensor k, Tensor v, const AttentionOptions& options) {
  std::vector<TensorUse> uses = {{"q", q},
                                 {"k", k},
                                 {"v", v},
                                 {"q_lengths", options.q_lengths},
                                 {"kv_lengths", options.kv_lengths},
                                 {"bias", options.bias},
                                 {"alibi_slopes", options.alibi_slopes},
                                 {"sinks", options.sinks}};
  if (drops_weights(options)) {
    uses.push_back({"dropout's seed", options.dropout->seed});
    uses.push_back({"dropout's offset", options.dropout->offset});
  }
  if (options.mask) add_uses(uses, *options.mask);
  std::ranges::copy(cache_tensors_of(options), std::back_inserter(uses));
  std::ranges::copy(precision_tensors_of(options), std::back_inserter(uses));
  return uses;
}

AttentionProblem resolve_arguments(TensorTable& tensors, Tensor q_tensor, Tensor k_tensor,
                                   Tensor v_tensor, const AttentionOptions& options) {
  const Argument q = argument_of(tensors, q_tensor, "q");
  const Argument k = argument_of(tensors, k_tensor, "k");
  const Argument v = argument_of(tensors, v_tensor, "v");
  check_q_k_v(q, k, v, options);

  AttentionProblem problem;
  problem.q = sequence_operand(tensors, q, "q's offsets");
  problem.k = sequence_operand(tensors, k, "k's offsets");
  problem.v = sequence_operand(tensors, v, "v's offsets");
  resolve_scalars(options, problem);
  resolve_cache(tensors, k, v, options, problem);

  const std::int64_t batch = problem.batch();
  if (const auto tensor = options.q_lengths) {
    problem.q_lengths = index_vector(argument_of(tensors, *tensor, "q_lengths"), batch, "batch");
  }
  if (const auto tensor = options.kv_lengths) {
    problem.kv_lengths = index_vector(argument_of(tensors, *tensor, "kv_lengths"), batch, "batch");
  }
  if (const auto tensor = options.bias) {
    problem.bias = bias_operand(argument_of(tensors, *tensor, "bias"), problem);
  }
  if (const auto tensor = options.alibi_slopes) {
    problem.alibi_slopes =
        slopes_operand(argument_of(tensors, *tensor, "alibi_slopes"), batch, problem.heads());
  }
  if (const auto tensor = options.sinks) {
    problem.sinks = sinks_operand(argument_of(tensors, *tensor, "sinks"), problem.heads());
  }
  if (options.score_function) {
    problem.score_function = resolve_score_function(tensors, *options.score_function, problem);
  }
  if (drops_weights(options)) problem.dropout = dropout_operands(tensors, *options.dropout);
  if (options.mask) problem.mask = resolve_mask(tensors, *options.mask, problem);
  if (const auto divisor = options.silu_divisor) {
    problem.silu_divisor = silu_divisor_of(*divisor, options, problem);
  }
  resolve_precision(tensors, options, problem);
  return problem;
}

DataType score_type(const AttentionProblem& problem) {
  return problem.q.type == DataType::kFloat64 ? DataType::kFloat64 : DataType::kFloat32;
}

}  // namespace treadle::graph
