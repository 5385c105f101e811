#include "graph/attention_node.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "graph/operands.h"
#include "support/text.h"

namespace treadle::graph {
namespace {

using support::refuse;

// Kernels hold a sum of two such numbers in 32 bits.
constexpr std::int64_t kDimLimit = std::int64_t{1} << 30;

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

void check_q_k_v(const Argument& q, const Argument& k, const Argument& v) {
  require_float(q);
  check_sequence_shape(q);
  for (const Argument& other : {k, v}) {
    if (other.spec.type != q.spec.type) {
      refuse(other.label, " has type ", name_of(other.spec.type), " but ", q.label, " has ",
             name_of(q.spec.type), "; q, k and v must have one type");
    }
    check_sequence_shape(other);
    require_same_dim(other, q, 0, "batch size");
    if (q.spec.dims[1] % other.spec.dims[1] != 0) {
      refuse(other.label, " has ", other.spec.dims[1], " heads but ", q.label, " has ",
             q.spec.dims[1], "; the number of key and value heads must divide the query's");
    }
  }
  require_same_dim(k, q, 3, "head size");
  require_same_dim(v, k, 2, "length");
}

std::optional<std::int64_t> window_of(std::optional<std::int64_t> keys, const char* name) {
  if (keys && *keys < 0) {
    refuse(name, " is ", *keys, "; it must be 0 or more, or unset for no limit");
  }
  // Wider than any sequence, so it hides nothing.
  return keys && *keys >= kDimLimit ? std::nullopt : keys;
}

void resolve_scalars(const AttentionOptions& options, AttentionProblem& problem) {
  // Scores are float32 unless the inputs are float64.
  const bool wide = problem.q.type == DataType::kFloat64;
  const char* score_type = wide ? "float64" : "float32";
  const auto narrowed = [wide](double value) { return wide ? value : static_cast<float>(value); };

  problem.scale = options.scale.value_or(1 / std::sqrt(static_cast<double>(problem.qk_size())));
  if (!std::isfinite(narrowed(problem.scale))) {
    refuse("scale is ", problem.scale, "; it must be a finite ", score_type,
           ", or unset for 1 / sqrt(head size)");
  }
  problem.softcap = options.softcap;
  if (const auto cap = options.softcap;
      cap && !(*cap > 0 && std::isfinite(narrowed(*cap)) && std::isfinite(narrowed(1 / *cap)))) {
    refuse("softcap is ", *cap, "; it must be a positive finite ", score_type,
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
  const auto broadcasts = [](std::int64_t dim, std::int64_t to) { return dim == 1 || dim == to; };
  if (!std::ranges::equal(operand.dims, scores, broadcasts)) {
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

constexpr std::array kHeadMajor = {0, 1, 2, 3};
constexpr std::array kTokenMajor = {0, 2, 1, 3};

/// Q's order of batch, head and row. The column stays innermost, as GPU engines need it.
std::array<int, 4> dimension_order(const TensorSpec& q) {
  const auto weight = [&q](int dim) {
    const bool says_nothing = q.strides[dim] <= 0 || (q.ragged && dim == 0);
    return says_nothing ? std::numeric_limits<std::int64_t>::max() : q.strides[dim];
  };
  std::array order = kHeadMajor;
  std::sort(order.begin(), order.begin() + 3,
            [&](int a, int b) { return weight(a) != weight(b) ? weight(a) > weight(b) : a < b; });
  return order;
}

Argument describe_result(TensorTable& tensors, Tensor tensor, std::string_view role, DataType type,
                         std::vector<std::int64_t> dims, OutputLayout layout,
                         std::span<const int> dense_order) {
  if (layout.strides.empty()) {
    const auto order = layout.ragged ? std::span<const int>(kTokenMajor) : dense_order;
    layout.strides = compact_strides({role, layout.name}, dims, order.first(dims.size()));
  }
  tensors[tensor.id].spec = {type, std::move(dims), std::move(layout.strides), layout.ragged,
                             std::move(layout.name)};
  const Argument result = argument_of(tensors, tensor, role);
  check_writable(result.label, result.spec);
  return result;
}

bool counts_tokens(const TensorSpec& spec) {
  return spec.ragged && spec.ragged->multiplier == spec.strides[2];
}

/// Where an output that nothing reads is put. It is packed if one of `models` shows how, since a
/// ragged batch padded to its longest sequence can be many times larger.
OutputLayout discarded_layout(std::initializer_list<const TensorSpec*> models,
                              std::int64_t row_elements) {
  for (const TensorSpec* model : models) {
    if (counts_tokens(*model) && model->ragged->total_rows) {
      return {.ragged = Ragged{model->ragged->offsets, row_elements, model->ragged->total_rows}};
    }
  }
  return {};
}

void check_fillable(const Argument& result, const Argument& first) {
  const Ragged& ragged = *result.spec.ragged;
  if (!ragged.total_rows || *ragged.total_rows >= kDimLimit) {
    refuse("fill_unused_rows needs the size of ", result.label,
           "; give it a total_rows below 2^30");
  }
  if (!counts_tokens(result.spec)) {
    refuse("fill_unused_rows needs offsets that count tokens, but ", result.label,
           " has the multiplier ", ragged.multiplier, "; use its row stride, ",
           result.spec.strides[2]);
  }
  if (ragged.offsets.id != first.spec.ragged->offsets.id) {
    refuse("fill_unused_rows needs one offset tensor, but ", result.label, " and ", first.label,
           " have different ones");
  }
  if (ragged.total_rows != first.spec.ragged->total_rows) {
    refuse("fill_unused_rows needs one total_rows, but ", result.label, " has ", *ragged.total_rows,
           " and ", first.label, " has ", *first.spec.ragged->total_rows);
  }
}

void infer_results(const AttentionNode& node, TensorTable& tensors, AttentionProblem& problem) {
  const TensorSpec& q = tensors[node.q.id].spec;
  const TensorRecord& lse_record = tensors[node.result.lse.id];
  std::vector lse_dims = {problem.batch(), problem.heads(), problem.q_extent()};
  if (lse_record.layout.strides.size() == 4) lse_dims.push_back(1);
  const DataType lse_type = q.type == DataType::kFloat64 ? q.type : DataType::kFloat32;
  const Argument lse = describe_result(tensors, node.result.lse, "lse", lse_type,
                                       std::move(lse_dims), lse_record.layout, kHeadMajor);
  if (lse_record.is_needed()) {
    problem.lse = sequence_operand(tensors, lse, "lse's offsets");
    trim_to_rank(*problem.lse, 3);
  }

  const TensorRecord& record = tensors[node.result.output.id];
  const bool discarded = !record.is_needed() && lse_record.is_needed();
  const Argument output = describe_result(
      tensors, node.result.output, "output", q.type,
      {problem.batch(), problem.heads(), problem.q_extent(), problem.v_size()},
      discarded ? discarded_layout({&lse.spec, &q}, problem.heads() * problem.v_size())
                : record.layout,
      dimension_order(q));
  problem.output = sequence_operand(tensors, output, "output's offsets");

  // Dense results are written in full anyway.
  const bool fills_output = node.options.fill_unused_rows && record.layout.ragged;
  const bool fills_lse = node.options.fill_unused_rows && lse_record.layout.ragged;
  if (fills_output) check_fillable(output, output);
  if (fills_lse) check_fillable(lse, fills_output ? output : lse);
  problem.fill_unused_rows = fills_output || fills_lse;
}

}  // namespace

AttentionNode add_attention(TensorTable& tensors, Tensor q, Tensor k, Tensor v,
                            const AttentionOptions& options) {
  const std::array<std::pair<std::optional<Tensor>, const char*>, 8> arguments = {{
      {q, "q"},
      {k, "k"},
      {v, "v"},
      {options.q_lengths, "q_lengths"},
      {options.kv_lengths, "kv_lengths"},
      {options.bias, "bias"},
      {options.alibi_slopes, "alibi_slopes"},
      {options.sinks, "sinks"},
  }};
  for (const auto& [tensor, role] : arguments) {
    if (tensor) tensors.check_handle(*tensor, role);
  }
  for (const auto& [tensor, role] : arguments) {
    if (tensor) tensors[tensor->id].is_read = true;
  }
  const TensorRecord result = {.spec = {}, .storage = Storage::kIntermediate};
  return {q, k, v, options, {.output = tensors.add(result), .lse = tensors.add(result)}};
}

AttentionProblem validate(const AttentionNode& node, TensorTable& tensors) {
  const AttentionOptions& options = node.options;
  const Argument q = argument_of(tensors, node.q, "q");
  const Argument k = argument_of(tensors, node.k, "k");
  const Argument v = argument_of(tensors, node.v, "v");
  check_q_k_v(q, k, v);

  AttentionProblem problem;
  problem.q = sequence_operand(tensors, q, "q's offsets");
  problem.k = sequence_operand(tensors, k, "k's offsets");
  problem.v = sequence_operand(tensors, v, "v's offsets");
  resolve_scalars(options, problem);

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
  infer_results(node, tensors, problem);
  return problem;
}

std::vector<OperandUse> operands_of(const AttentionProblem& problem) {
  std::vector<OperandUse> uses;
  const auto add_sequence = [&uses](const SequenceOperand& operand, std::string_view role,
                                    std::string_view offsets_role) {
    uses.push_back({role, &operand});
    if (operand.ragged) uses.push_back({offsets_role, &operand.ragged->offsets});
  };
  add_sequence(problem.q, "q", "q's offsets");
  add_sequence(problem.k, "k", "k's offsets");
  add_sequence(problem.v, "v", "v's offsets");
  add_sequence(problem.output, "output", "output's offsets");
  if (problem.lse) add_sequence(*problem.lse, "lse", "lse's offsets");
  if (problem.q_lengths) uses.push_back({"q_lengths", &*problem.q_lengths});
  if (problem.kv_lengths) uses.push_back({"kv_lengths", &*problem.kv_lengths});
  if (problem.bias) uses.push_back({"bias", &*problem.bias});
  if (problem.alibi_slopes) uses.push_back({"alibi_slopes", &*problem.alibi_slopes});
  if (problem.sinks) uses.push_back({"sinks", &*problem.sinks});
  return uses;
}

}  // namespace treadle::graph
