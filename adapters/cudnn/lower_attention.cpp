// sdpa, sdpa_fp8 and sdpa_mxfp8, with their backward passes, and the mask of their dropout.
#include <algorithm>
#include <bit>
#include <numbers>

#include "dropout_factors.h"
#include "float8_scales.h"
#include "lowering.h"

namespace treadle::cudnn {
namespace {

using support::refuse;

/// What both passes take.
struct Attention {
  Index q, k, v;
  Tensor q_tensor, k_tensor, v_tensor;
  AttentionOptions options;
};

Tensor read_sequences(Lowering& lowering, Index index) {
  const Tensor tensor = lowering.read(index);
  const TensorEntry& entry = lowering.entry(index);
  if (entry.dims.size() != 4) {
    refuse(label_of(entry), " has dims ", entry.dims, "; it needs four: (B, H, S, D)");
  }
  return tensor;
}

bool is_on_device(Lowering& lowering, std::optional<Index> scale) {
  return scale && !lowering.entry(*scale).is_pass_by_value && !lowering.entry(*scale).value;
}

/// A scale in device memory is the first step of the score function, and the last of its gradient.
Tensor times_device_scale(Lowering& lowering, Tensor values, std::optional<Index> scale) {
  if (!is_on_device(lowering, scale)) return values;
  return lowering.graph().pointwise(Pointwise::kMul, {values, lowering.read(*scale)});
}

void read_scale(Lowering& lowering, AttentionOptions& options) {
  const auto index = lowering.optional_input("attn_scale");
  if (!index) {
    options.scale = lowering.number("attn_scale").value_or(1);
  } else if (is_on_device(lowering, index)) {
    options.scale = 1;
    options.score_function = {times_device_scale(lowering, lowering.graph().score(), index)};
  } else {
    options.scale = lowering.read_number(*index);
  }
}

void read_band(Lowering& lowering, AttentionOptions& options) {
  options.diagonal = lowering.flag("bottom_right") ? Diagonal::kBottomRight : Diagonal::kTopLeft;
  if (const auto left = lowering.integer("left_bound")) {
    if (*left < 1)
      refuse("the left bound is ", *left, "; it counts the diagonal, so give 1 or more");
    options.window_left = *left - 1;
  }
  options.window_right = lowering.integer("right_bound");
  if (options.window_right.value_or(0) < 0) {
    refuse("the right bound is ", *options.window_right, "; give 0 or more");
  }
}

std::optional<Tensor> read_lengths(Lowering& lowering, const std::string& side) {
  const auto lengths = lowering.optional_input("seq_len_" + side);
  const auto sums = lowering.optional_input("cu_seq_len_" + side);
  if (lengths && sums) refuse("seq_len_", side, " and cu_seq_len_", side, " are both given");
  if (!lowering.flag("padding_mask")) {
    // A score_mod may mask by them itself.
    if ((lengths || sums) && !lowering.optional_input("score"))
      missing("sequence lengths are given, but the padding mask is not set");
    return std::nullopt;
  }
  if (lengths) return lowering.read(lengths);
  if (!sums) missing("the padding mask needs seq_len_", side, " or cu_seq_len_", side);
  Graph& graph = lowering.graph();
  const Tensor tensor = lowering.read(*sums);
  return graph.pointwise(
      Pointwise::kSub, {graph.slice(tensor, {{.start = 1}}), graph.slice(tensor, {{.stop = -1}})});
}

/// The slopes of ALiBi's paper: a geometric series over the largest power of two of the heads, and
/// for the other heads the odd terms of a series that falls half as fast.
Tensor alibi_slopes(Graph& graph, std::int64_t heads) {
  using enum Pointwise;
  const auto with = [&graph](Pointwise operation, Tensor tensor, double number) {
    return graph.pointwise(operation, {tensor, graph.constant(number)});
  };
  const auto first = static_cast<double>(std::bit_floor(static_cast<std::uint64_t>(heads)));
  const Tensor head = counter(graph, heads);
  const Tensor term = graph.pointwise(
      kSelect, {with(kAdd, head, 1), with(kAdd, head, 0.5 - first), with(kLess, head, first)});
  return graph.pointwise(kExp, {with(kMul, term, -8 * std::numbers::ln2 / first)});
}

/// Treadle's ALiBi is zero on the diagonal, and cuDNN's where the key's number is the query's. The
/// difference is constant in a row, so it shows in the statistics and against a sink.
void read_alibi(Lowering& lowering, Attention& attention, bool has_stats) {
  if (!lowering.flag("alibi")) return;
  AttentionOptions& options = attention.options;
  if (options.window_right != 0) decline("ALiBi needs a causal mask: a right bound of 0");
  const Dims& q = lowering.entry(attention.q).dims;
  const bool is_square = !options.q_lengths && !lowering.entry(attention.q).ragged_offset &&
                         q[2] == lowering.entry(attention.k).dims[2];
  if (options.diagonal == Diagonal::kBottomRight && !is_square && (has_stats || options.sinks)) {
    decline("ALiBi with statistics or a sink needs the top-left diagonal");
  }
  if (q[1] > 0) options.alibi_slopes = alibi_slopes(lowering.graph(), q[1]);
}

void read_dropout(Lowering& lowering, AttentionOptions& options) {
  const auto probability = lowering.number("dropout");
  if (!probability) return;
  const Index seed = lowering.input("seed");
  const Index offset = lowering.input("offset");
  if (*probability == 0 && !lowering.optional_output("rng_dump")) return;
  options.dropout = {*probability, lowering.read(seed), lowering.read(offset)};
}

void define_dropout_mask(Lowering& lowering, Index q, const AttentionOptions& options,
                         std::int64_t keys) {
  const auto index = lowering.optional_output("rng_dump");
  if (!index) return;
  if (!options.dropout) missing("rng_dump needs dropout with a seed and an offset");
  Dims dims = lowering.entry(q).dims;
  // With pages, only the caller knows how many keys it wants.
  const Dims& given = lowering.entry(*index).dims;
  dims[3] = options.k_page_table && given.size() == 4 ? given[3] : keys;
  const Tensor mask = lowering.graph().dropout_mask(*options.dropout, dims);
  lowering.define(*index, {mask, DataType::kFloat32, dims, row_major(dims)});
}

/// cuDNN does not differentiate `score_mod`: without `score_mod_bprop` the gradient passes as it
/// is.
void read_score_mod(Lowering& lowering, AttentionOptions& options) {
  const auto read = [&lowering](const std::string& role) -> std::optional<Tensor> {
    if (!lowering.optional_input(role)) return std::nullopt;
    return lowering.read_for_broadcast(lowering.input("modified_" + role));
  };
  const auto result = read("score");
  const auto gradient = read("score_gradient");
  if (!result && !gradient) return;
  Graph& graph = lowering.graph();
  const auto scale = lowering.optional_input("attn_scale");
  options.score_function = {
      result ? *result : times_device_scale(lowering, graph.score(), scale),
      times_device_scale(lowering, gradient ? *gradient : graph.score_gradient(), scale)};
}

/// cuDNN declines these too, and its callers count on that: their references give NaN there.
void decline_rows_without_keys(Lowering& lowering, const Attention& attention) {
  const AttentionOptions& options = attention.options;
  if (options.kv_lengths || lowering.optional_input("k_table")) return;
  const bool is_shifted = options.diagonal == Diagonal::kBottomRight && options.window_right;
  const std::int64_t queries = lowering.entry(attention.q).dims[2];
  const std::int64_t keys = lowering.entry(attention.k).dims[2];
  if (queries > keys && (is_shifted || options.window_left)) {
    decline("there are ", queries, " queries and ", keys,
            " keys; a left bound or a bottom-right mask then needs the padding mask");
  }
}

Attention read_attention(Lowering& lowering, bool has_stats) {
  const fe::DataType_t compute = lowering.compute_type();
  const Index q = lowering.input("q");
  const Index k = lowering.input("k");
  const Index v = lowering.input("v");
  Attention attention = {q,
                         k,
                         v,
                         read_sequences(lowering, q),
                         read_sequences(lowering, k),
                         read_sequences(lowering, v),
                         {}};
  if (compute == fe::DataType_t::DOUBLE && lowering.held_type(q) != DataType::kFloat64) {
    decline("the compute type is DOUBLE; use FLOAT");
  }
  AttentionOptions& options = attention.options;
  read_scale(lowering, options);
  read_score_mod(lowering, options);
  read_band(lowering, options);
  options.q_lengths = read_lengths(lowering, "q");
  options.kv_lengths = read_lengths(lowering, "kv");
  if (const auto bias = lowering.optional_input("bias")) {
    if (lowering.held_type(*bias) == DataType::kBool)
      decline("bias is added, so it cannot be BOOLEAN");
    options.bias = lowering.read(bias);
  }
  options.sinks = lowering.read(lowering.optional_input("sink_token"));
  decline_rows_without_keys(lowering, attention);
  read_alibi(lowering, attention, has_stats);
  read_dropout(lowering, options);
  read_float8_scales(lowering, options);
  return attention;
}

/// The kernels write Stats and its siblings with one set of strides, so dense ones that differ are
/// copied.
bool need_copies(Lowering& lowering, std::initializer_list<std::optional<Index>> results, Index q) {
  const Dims& dims = lowering.entry(q).dims;
  std::set<Dims> layouts;
  for (const auto index : results) {
    if (!index) continue;
    const TensorEntry& entry = lowering.entry(*index);
    if (entry.ragged_offset) return false;
    const bool is_given = !entry.is_virtual && entry.strides.size() == 4;
    Dims strides = is_given ? entry.strides : row_major({dims[0], dims[1], dims[2]});
    strides.resize(3);
    for (std::size_t axis = 0; axis < strides.size(); ++axis) {
      if (dims[axis] == 1) strides[axis] = 0;
    }
    layouts.insert(strides);
  }
  return layouts.size() > 1;
}

/// Stats and its siblings have a last dim of 1, which Treadle's have only as outputs.
void define_row_values(Lowering& lowering, Index index, Tensor values, Index q, bool is_copied) {
  const bool is_wide = lowering.held_type(q) == DataType::kFloat64;
  const DataType type = is_wide ? DataType::kFloat64 : DataType::kFloat32;
  TensorEntry& entry = lowering.entry(index);
  if (entry.type == fe::DataType_t::NOT_SET) {
    entry.type = is_wide ? fe::DataType_t::DOUBLE : fe::DataType_t::FLOAT;
  }
  Dims dims = lowering.entry(q).dims;
  dims[3] = 1;
  if (is_copied || entry.is_virtual || lowering.declared_type(index) != type) {
    values = lowering.graph().reshape(values, dims);
  }
  lowering.define(index, {values, type, dims, row_major(dims)});
}

void lower_forward(Lowering& lowering) {
  if (!lowering.integer("generate_stats")) missing("generate_stats is not set");
  // Only the backward pass needs a workspace for each row.
  lowering.integer("max_total_q");
  lowering.integer("max_total_kv");
  const auto stats = lowering.optional_output("Stats");
  const auto max = lowering.optional_output("score_max");
  const auto sum = lowering.optional_output("score_sum_exp");
  auto [q, k, v, q_tensor, k_tensor, v_tensor, options] = read_attention(lowering, stats || max);
  options.k_page_table = lowering.read(lowering.optional_input("k_table"));
  options.v_page_table = lowering.read(lowering.optional_input("v_table"));
  const auto most_keys = lowering.integer("max_seq_len_kv");
  if (options.k_page_table || options.v_page_table) {
    if (!options.kv_lengths && !lowering.optional_input("score"))
      missing("page tables need the padding mask");
    options.max_kv_length = most_keys;
  }

  Graph& graph = lowering.graph();
  if (const auto bits = lowering.optional_input("block_mask")) {
    const bool is_paged = options.k_page_table.has_value();
    if (is_paged && !most_keys) missing("block_mask with page tables needs max_seq_len_kv");
    options.mask = graph.plan_mask({.q_extent = lowering.entry(q).dims[2],
                                    .kv_extent = is_paged ? *most_keys : lowering.entry(k).dims[2],
                                    .block_bits = lowering.read(bits)});
  }
  AttentionResult result = graph.attention(q_tensor, k_tensor, v_tensor, options);
  if (const auto factors = read_dropout_factors(lowering)) {
    result.output = output_with_factors(lowering, options, *factors, result.lse);
  }
  Dims dims = lowering.entry(q).dims;
  dims[3] = lowering.entry(v).dims[3];
  const DataType type = options.output_type.value_or(lowering.held_type(q));
  lowering.define("O", {result.output, type, dims, row_major(dims)});
  if (options.output_type) define_amaxes(lowering, result);
  const bool are_copied = need_copies(lowering, {stats, max, sum}, q);
  if (stats) define_row_values(lowering, *stats, result.lse, q, are_copied);
  if (max) define_row_values(lowering, *max, graph.softmax_terms(result).max, q, are_copied);
  if (sum) define_row_values(lowering, *sum, graph.softmax_terms(result).sum, q, are_copied);
  define_dropout_mask(lowering, q, options, lowering.entry(k).dims[2]);
}

void define_gradient(Lowering& lowering, const std::string& role, std::optional<Tensor> gradient,
                     std::optional<Index> of, std::optional<std::int64_t> total_rows = {},
                     std::optional<DataType> type = {}) {
  const auto index = lowering.optional_output(role);
  if (!index) return;
  if (!gradient || !of) missing(role, " is given without the tensor whose gradient it is");
  const TensorEntry& model = lowering.entry(*of);
  const Dims strides =
      model.ragged_offset ? model.strides : strides_like(model.dims, model.strides);
  lowering.define(
      *index, {*gradient, type.value_or(lowering.held_type(*of)), model.dims, strides, total_rows});
}

/// cuDNN sums the bias's gradient over the dims that are 1 in dBias, whatever those of the bias.
/// Where they differ, the pass gets a bias with the dims of both, and of a dropout mask, which
/// joins the bias. Returns those dims.
std::optional<Dims> widen_bias(Lowering& lowering, AttentionOptions& options) {
  const auto gradient = lowering.optional_output("dBias");
  if (!gradient || !options.bias) return std::nullopt;
  const Dims& wanted = lowering.entry(*gradient).dims;
  Dims dims = lowering.entry(lowering.input("bias")).dims;
  const auto mask = lowering.optional_input("dropout_mask");
  const Dims& masked = mask ? lowering.entry(*mask).dims : dims;
  if (mask && (masked.size() != dims.size() || wanted.size() != dims.size()))
    decline("the dropout mask, the bias and dBias must have as many dims");
  if ((wanted == dims && !mask) || wanted.size() != dims.size()) return std::nullopt;
  for (std::size_t axis = 0; axis < dims.size(); ++axis)
    dims[axis] = std::max({dims[axis], wanted[axis], masked[axis]});
  options.bias = broadcast(lowering.graph(), *options.bias, dims, DataType::kFloat32);
  return dims;
}

void define_summed_gradient(Lowering& lowering, Index index, Tensor gradient, Dims dims) {
  std::vector<int> axes;
  for (std::size_t axis = 0; axis < dims.size(); ++axis) {
    if (lowering.entry(index).dims[axis] != 1) continue;
    axes.push_back(static_cast<int>(axis));
    dims[axis] = 1;
  }
  const DataType type = lowering.declared_type(index);
  const Tensor sum = lowering.graph().reduce(Reduction::kSum, gradient, axes, type);
  lowering.define(index, {sum, type, dims, row_major(dims)});
}

void lower_backward(Lowering& lowering) {
  auto [q, k, v, q_tensor, k_tensor, v_tensor, options] = read_attention(lowering, true);
  const auto wide_dims = widen_bias(lowering, options);
  AttentionBackwardInputs inputs = {
      .q = q_tensor,
      .k = k_tensor,
      .v = v_tensor,
      .output = lowering.read(lowering.input("o")),
      .lse = lowering.read(lowering.input("stats")),
      .output_gradient = lowering.read(lowering.input("dO")),
      .deterministic = lowering.flag("deterministic") || lowering.options().deterministic};
  read_float8_scales(lowering, inputs);
  const auto factors = read_dropout_factors(lowering);
  const AttentionGradients gradients =
      factors ? gradients_with_factors(lowering, inputs, options, *factors)
              : lowering.graph().attention_backward(inputs, options);
  const auto queries = lowering.integer("max_total_q");
  const auto keys = lowering.integer("max_total_kv");
  define_gradient(lowering, "dQ", gradients.q, q, queries, inputs.gradient_type);
  define_gradient(lowering, "dK", gradients.k, k, keys, inputs.gradient_type);
  define_gradient(lowering, "dV", gradients.v, v, keys, inputs.gradient_type);
  if (inputs.gradient_type) define_amaxes(lowering, gradients);
  if (wide_dims) {
    define_summed_gradient(lowering, lowering.output("dBias"), gradients.bias.value(), *wide_dims);
  } else {
    define_gradient(lowering, "dBias", gradients.bias, lowering.optional_input("bias"));
  }
  define_gradient(lowering, "dSink_token", gradients.sinks, lowering.optional_input("sink_token"));
  define_dropout_mask(lowering, q, options, lowering.entry(k).dims[2]);
}

/// That of the attention which takes these scores.
std::optional<Index> scale_of(const Lowering& lowering, Index scores) {
  for (const Node& node : lowering.description().nodes) {
    const auto own = node.inputs.find("score");
    const auto scale = node.inputs.find("attn_scale");
    if (own != node.inputs.end() && own->second == scores && scale != node.inputs.end())
      return scale->second;
  }
  return std::nullopt;
}

/// A placeholder stands for the scores, or for their gradient, while a `score_mod` is recorded.
void lower_placeholder(Lowering& lowering) {
  const bool is_wide = lowering.held_type(lowering.input("q")) == DataType::kFloat64;
  const DataType type = is_wide ? DataType::kFloat64 : DataType::kFloat32;
  lowering.input("k");
  Graph& graph = lowering.graph();
  if (const auto index = lowering.optional_output("score")) {
    const Tensor scores = times_device_scale(lowering, graph.score(), scale_of(lowering, *index));
    lowering.define_score(*index, scores, type);
  }
  if (const auto index = lowering.optional_output("score_gradient"))
    lowering.define_score(*index, graph.score_gradient(), type);
}

/// Gives what `rng_dump` does for the same seed and offset.
void lower_rng(Lowering& lowering) {
  if (lowering.integer("distribution") != static_cast<int>(fe::RngDistribution_t::BERNOULLI))
    decline("the distribution must be BERNOULLI");
  const auto probability = lowering.number("probability");
  if (!probability) missing("the Bernoulli probability is not set");
  if (!(*probability > 0 && *probability <= 1))
    refuse("the probability is ", *probability, "; it must be above 0 and at most 1");
  const Index result = lowering.output("Y");
  const Dims dims = lowering.entry(result).dims;
  if (dims.empty()) missing("the result has no dims; set them");
  if (dims.size() > 4) decline("the result has dims ", dims, "; it may have at most four");
  Dims padded = dims;
  padded.insert(padded.begin(), 4 - dims.size(), 1);
  Graph& graph = lowering.graph();
  const Tensor mask = graph.dropout_mask({1 - *probability, lowering.read(lowering.input("seed")),
                                          lowering.read(lowering.input("offset"))},
                                         padded);
  lowering.define(result, {padded == dims ? mask : graph.reshape(mask, dims), DataType::kFloat32,
                           dims, channels_last(dims)});
}

}  // namespace

Rule attention_rule(std::string_view operation) {
  for (const std::string name : {"sdpa", "sdpa_fp8", "sdpa_mxfp8"}) {
    if (operation == name) return lower_forward;
    if (operation == name + "_backward") return lower_backward;
  }
  if (operation == "rng") return lower_rng;
  return operation == "placeholder" ? lower_placeholder : nullptr;
}

}  // namespace treadle::cudnn
