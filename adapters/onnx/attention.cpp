// Reads and checks an Attention node and its tensors.
#include "attention.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "operators.h"
#include "support/text.h"

namespace treadle::onnx {
namespace {

using support::refuse;

constexpr std::array<const char*, kAttentionPorts> kPortNames = {"Q",
                                                                 "K",
                                                                 "V",
                                                                 "attn_mask",
                                                                 "past_key",
                                                                 "past_value",
                                                                 "nonpad_kv_seqlen",
                                                                 "Y",
                                                                 "present_key",
                                                                 "present_value",
                                                                 "qk_matmul_output"};

using Arrays = std::array<std::optional<Array>, kOutput>;

struct AttentionNode {
  AttentionNode(const Node& node, const Node& fused)
      : version(node.version),
        q_heads(node.attribute<std::int64_t>("q_num_heads")),
        kv_heads(node.attribute<std::int64_t>("kv_num_heads")),
        causal(node.attribute<std::int64_t>("is_causal").value_or(0)),
        left(node.attribute<std::int64_t>("left_window_size").value_or(-1)),
        right(node.attribute<std::int64_t>("right_window_size").value_or(-1)),
        stage(node.attribute<std::int64_t>("qk_matmul_output_mode").value_or(0)),
        precision(node.attribute<std::int64_t>("softmax_precision").value_or(0)),
        scale(node.attribute<float>("scale")),
        softcap(node.attribute<float>("softcap").value_or(0)) {
    key = {version,
           q_heads.value_or(0),
           kv_heads.value_or(0),
           causal,
           left,
           right,
           stage,
           precision,
           scale ? 1 : 0,
           std::bit_cast<std::int32_t>(scale.value_or(0)),
           std::bit_cast<std::int32_t>(softcap)};
    for (int port = 0; port < kAttentionPorts; ++port) {
      places[port] = port < kOutput ? place_among(fused.inputs, node.input(port))
                                    : place_among(fused.outputs, node.output(port - kOutput));
      key.push_back(places[port] ? 1 : 0);
    }
  }

  int version;
  std::optional<std::int64_t> q_heads, kv_heads;
  std::int64_t causal, left, right, stage, precision;
  std::optional<float> scale;
  float softcap;
  std::array<Place, kAttentionPorts> places;
  /// All of the above but the places' numbers, so that a model's layers share their plans.
  PlanKey key;
};

/// Of a tensor that is stored as (batch, rows, heads * size).
Dims rows_first_strides(const Dims& dims) {
  return {dims[2] * dims[1] * dims[3], dims[3], dims[1] * dims[3], 1};
}

TensorSpec heads_first(const Array& array, int port, std::optional<std::int64_t> heads) {
  const char* name = kPortNames[port];
  const char* attribute = port == kQuery ? "q_num_heads" : "kv_num_heads";
  const Dims& dims = array.dims;
  TensorSpec spec = {.type = array.type, .dims = dims, .name = name};
  if (dims.size() == 3) {
    if (heads.value_or(0) < 1 || dims[2] % *heads != 0) {
      refuse(name, " has dims ", dims, "; it needs the attribute ", attribute, ", dividing ",
             dims[2]);
    }
    spec.dims = {dims[0], *heads, dims[1], dims[2] / *heads};
    spec.strides = rows_first_strides(spec.dims);
  } else if (dims.size() != 4) {
    refuse(name, " has dims ", dims,
           "; it needs (batch, heads, length, size) or (batch, length, heads * size)");
  } else if (heads.value_or(dims[1]) != dims[1]) {
    refuse(name, " has dims ", dims, " but ", attribute, " is ", *heads, "; leave that out");
  }
  if (spec.dims[1] == 0 || spec.dims[3] == 0) {
    refuse(name, " has dims ", dims, "; the heads and the head size must be at least 1");
  }
  return spec;
}

/// A negative dim of `wanted` may be any.
void require_dims(const TensorSpec& spec, Dims wanted, const char* meaning) {
  for (std::size_t axis = 0; axis < wanted.size(); ++axis) {
    if (wanted[axis] < 0) wanted[axis] = axis < spec.dims.size() ? spec.dims[axis] : 1;
  }
  if (spec.dims != wanted) {
    refuse(spec.name, " has dims ", spec.dims, "; it needs ", wanted, ", as ", meaning);
  }
}

void resolve_keys(AttentionProblem& problem) {
  constexpr const char* kMeaning = "batch, heads, length, size";
  const auto& specs = problem.specs;
  const Dims& q = specs[kQuery]->dims;
  const Dims& k = specs[kKey]->dims;
  require_dims(*specs[kKey], {q[0], -1, -1, q[3]}, kMeaning);
  require_dims(*specs[kValue], {q[0], k[1], k[2], -1}, kMeaning);
  if (q[1] % k[1] != 0) refuse("K has ", k[1], " heads; they must divide Q's ", q[1]);
  if (specs[kPastKey].has_value() != specs[kPastValue].has_value()) {
    refuse("only one of past_key and past_value is given; give both, or neither");
  }
  if (specs[kPastKey]) {
    if (specs[kLengths]) refuse("nonpad_kv_seqlen is given with a past; give one or the other");
    require_dims(*specs[kPastKey], {k[0], k[1], -1, k[3]}, kMeaning);
    problem.past = specs[kPastKey]->dims[2];
    require_dims(*specs[kPastValue], {k[0], k[1], problem.past, specs[kValue]->dims[3]}, kMeaning);
  }
  if (specs[kLengths]) require_dims(*specs[kLengths], {q[0]}, "one length for each batch entry");
  problem.reached = problem.total = problem.past + k[2];
}

void resolve_mask(AttentionProblem& problem, int version) {
  Dims& dims = problem.specs[kMask]->dims;
  const Dims& q = problem.specs[kQuery]->dims;
  const Dims scores = {q[0], q[1], q[2], problem.total};
  const Dims given = dims;
  // Since opset 24 a last dim of 1 is a short one like any other.
  if (!dims.empty() && dims.back() < problem.total && version >= 24) problem.reached = dims.back();
  bool fits = dims.size() <= 4;
  if (fits) dims.insert(dims.begin(), 4 - dims.size(), 1);
  for (int axis = 0; fits && axis < 4; ++axis) {
    fits = dims[axis] == 1 || dims[axis] == (axis == 3 ? problem.reached : scores[axis]);
  }
  if (!fits) {
    refuse("attn_mask has dims ", given, "; they must broadcast to the scores' ", scores,
           version >= 24 ? ", except that the last may be shorter" : "");
  }
}

std::optional<std::int64_t> window_of(std::int64_t keys, const char* name) {
  if (keys < -1) refuse(name, " is ", keys, "; it must be 0 or more, or -1 for no limit");
  // Wider than any sequence, and small enough to add to.
  constexpr std::int64_t kWidest = std::int64_t{1} << 40;
  return keys < 0 || keys > kWidest ? std::nullopt : std::optional(keys);
}

void resolve_attributes(AttentionProblem& problem, const AttentionNode& node) {
  const auto size = static_cast<double>(problem.specs[kQuery]->dims[3]);
  problem.scale = node.scale ? *node.scale : 1 / std::sqrt(size);
  if (node.softcap > 0) problem.softcap = node.softcap;
  problem.left = window_of(node.left, "left_window_size");
  problem.right = window_of(node.right, "right_window_size");
  if (node.causal != 0) problem.right = 0;
  if (node.stage < 0 || node.stage > 3) {
    refuse("qk_matmul_output_mode is ", node.stage, "; it must be from 0 to 3");
  }
  problem.stage = static_cast<ScoreStage>(node.stage);
  problem.needs_float64 = type_of(static_cast<int>(node.precision)) == DataType::kFloat64;
}

AttentionProblem resolve_attention(const AttentionNode& node, const Arrays& arrays) {
  AttentionProblem problem;
  for (int port = 0; port < kOutput; ++port) {
    const auto& array = arrays[port];
    if (port <= kValue) {
      const auto heads = port == kQuery ? node.q_heads : node.kv_heads;
      problem.specs[port] = heads_first(array.value(), port, heads);
    } else if (array) {
      problem.specs[port] = {.type = array->type, .dims = array->dims, .name = kPortNames[port]};
    }
  }
  resolve_keys(problem);
  if (problem.specs[kMask]) resolve_mask(problem, node.version);
  resolve_attributes(problem, node);
  return problem;
}

void attend(const Call& call, const AttentionNode& node) {
  Arrays arrays;
  std::array<void*, kAttentionPorts> addresses = {};
  PlanKey key = node.key;
  for (int port = 0; port < kOutput; ++port) {
    arrays[port] = call.input(node.places[port]);
    if (arrays[port]) addresses[port] = arrays[port]->data;
    add_to_key(key, arrays[port]);
  }
  AttentionProblem problem = resolve_attention(node, arrays);

  bool has_work = false;
  const auto make = [&](int port, DataType type, const Dims& dims, bool rows_first = false) {
    const Dims stored = rows_first ? Dims{dims[0], dims[2], dims[1] * dims[3]} : dims;
    addresses[port] = call.output(node.places[port], stored);
    if (addresses[port] == nullptr) return;
    const Dims row_major = {dims[1] * dims[2] * dims[3], dims[2] * dims[3], dims[3], 1};
    problem.specs[port] = {.type = type,
                           .dims = dims,
                           .strides = rows_first ? rows_first_strides(dims) : row_major,
                           .name = kPortNames[port]};
    has_work = true;
  };
  const TensorSpec& q = *problem.specs[kQuery];
  const TensorSpec& v = *problem.specs[kValue];
  const std::int64_t batch = q.dims[0];
  make(kOutput, q.type, {batch, q.dims[1], q.dims[2], v.dims[3]}, arrays[kQuery]->dims.size() == 3);
  make(kPresentKey, q.type, {batch, v.dims[1], problem.total, q.dims[3]});
  make(kPresentValue, v.type, {batch, v.dims[1], problem.total, v.dims[3]});
  make(kScores, q.type, {batch, q.dims[1], q.dims[2], problem.total});
  if (!has_work) return;
  call.run(kAttention, key, addresses,
           [&](Recipe& recipe) { describe_attention(recipe, problem, call.device()); });
}

}  // namespace

std::optional<std::string> decline_attention(const Node& node) {
  if (node.version < 23 || node.version > 25) {
    return support::concat("it has the form of opset ", node.version);
  }
  for (int port = 0; port < kOutput; ++port) {
    const Port input = node.input(port);
    if (input.name.empty() || type_of(input.type)) continue;
    return support::concat(kPortNames[port], " has ONNX's type number ", input.type,
                           "; it must be a float type, bool, int8, uint8, int32 or int64");
  }
  return std::nullopt;
}

Operator attention_operator(const Node& node, const Node& fused) {
  return [read = AttentionNode(node, fused)](const Call& call) { attend(call, read); };
}

}  // namespace treadle::onnx
