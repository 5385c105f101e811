// Attention as a Treadle graph. `Graph::attention` makes Y. Scores that are an output are made
// apart, by a matmul, and so is Y on a GPU whose attention kernels cannot take the tensors.
#include <algorithm>
#include <initializer_list>
#include <limits>

#include "attention.h"
#include "treadle/error.h"

namespace treadle::onnx {
namespace {

constexpr double kHidden = -std::numeric_limits<double>::infinity();

// On a GPU, heads are padded to a multiple of it.
constexpr std::int64_t kHeadStep = 8;

class AttentionGraph {
 public:
  AttentionGraph(Recipe& recipe, const AttentionProblem& problem, Device device)
      : recipe_(recipe),
        graph_(recipe.graph),
        problem_(problem),
        device_(device),
        batch_(spec(kQuery).dims[0]),
        heads_(spec(kQuery).dims[1]),
        rows_(spec(kQuery).dims[2]),
        qk_size_(spec(kQuery).dims[3]),
        kv_heads_(spec(kValue).dims[1]),
        v_size_(spec(kValue).dims[3]),
        type_(common_type()),
        sum_type_(type_ == DataType::kFloat64 ? type_ : DataType::kFloat32) {}

  void describe() {
    // A graph may hold nothing that no output needs.
    const bool needs_scores = has(kOutput) || has(kScores);
    if (needs_scores || has(kPresentKey)) k_ = all_rows(kKey, kPastKey, kPresentKey);
    if (has(kOutput) || has(kPresentValue)) v_ = all_rows(kValue, kPastValue, kPresentValue);
    if (!needs_scores) return;
    q_ = as(input(kQuery), spec(kQuery).type, type_);
    k_ = as(k_, spec(kKey).type, type_);
    if (has(kOutput)) v_ = as(v_, spec(kValue).type, type_);
    if (has(kMask) && (has(kOutput) || problem_.stage >= ScoreStage::kMasked)) mask_ = read_mask();
    if (has(kLengths)) lengths_ = input(kLengths);

    const bool by_matmuls = has(kOutput) && !has_engine();
    if (has(kOutput) && !by_matmuls) add_attention();
    if (has(kScores) || by_matmuls) add_scores(by_matmuls);
  }

 private:
  [[nodiscard]] bool has(int port) const { return problem_.specs[port].has_value(); }
  [[nodiscard]] const TensorSpec& spec(int port) const { return *problem_.specs[port]; }

  [[nodiscard]] DataType common_type() const {
    const DataType q = spec(kQuery).type;
    const DataType v = spec(kValue).type;
    if (problem_.needs_float64 || q == DataType::kFloat64 || v == DataType::kFloat64) {
      return DataType::kFloat64;
    }
    return q == v ? q : DataType::kFloat32;
  }

  [[nodiscard]] std::int64_t widened(std::int64_t size) const {
    const bool on_gpu = device_.kind == Device::Kind::kCuda;
    return on_gpu ? (size + kHeadStep - 1) / kHeadStep * kHeadStep : size;
  }

  /// Whether the device has attention for the type and the head sizes.
  [[nodiscard]] bool has_engine() const {
    Graph probe;
    const auto row = [&](std::int64_t size) {
      return probe.input({type_, {1, 1, 1, widened(size)}});
    };
    probe.output(probe.attention(row(qk_size_), row(qk_size_), row(v_size_)).output);
    try {
      probe.check_support({.device = device_});
      return true;
    } catch (const Unsupported&) {
      return false;
    }
  }

  Tensor input(int port) { return recipe_.input(port, spec(port)); }

  void output(int port, Tensor result) {
    recipe_.output(port, result, {.strides = spec(port).strides, .name = spec(port).name});
  }

  Tensor apply(Pointwise operation, std::initializer_list<Tensor> arguments) {
    return graph_.pointwise(operation, arguments);
  }

  Tensor copy(Tensor tensor, DataType type) {
    return graph_.pointwise(Pointwise::kIdentity, {tensor}, {type});
  }

  Tensor as(Tensor tensor, DataType from, DataType to) {
    return from == to ? tensor : copy(tensor, to);
  }

  /// Each element's position along `axis`. Q lends its address, and is not read.
  Tensor positions(Dims dims, int axis) {
    const TensorSpec like = {spec(kQuery).type, std::move(dims), Dims(4)};
    return graph_.index(recipe_.input(kQuery, like), axis);
  }

  /// Lengthens the last axis of a tensor of `dims` to `size`.
  Tensor pad(Tensor tensor, DataType type, Dims dims, std::int64_t size, double value) {
    if (dims[3] == size) return tensor;
    dims[3] = size - dims[3];
    const Tensor constant = graph_.constant(value, type);
    const Tensor filler =
        graph_.pointwise(Pointwise::kSelect, {constant, constant, positions(dims, 3)}, {type});
    return graph_.concatenate({tensor, filler}, 3);
  }

  /// What the mask reaches of an axis of keys.
  Tensor reached(Tensor tensor, int axis) {
    if (problem_.reached == problem_.total) return tensor;
    std::vector<Slice> slices(axis + 1);
    slices[axis].stop = problem_.reached;
    return graph_.slice(tensor, slices);
  }

  Tensor all_rows(int fresh, int past, int present) {
    const Tensor rows = input(fresh);
    const Tensor all = has(past) ? graph_.concatenate({input(past), rows}, 2) : rows;
    if (has(present)) output(present, has(past) ? all : copy(all, spec(fresh).type));
    return all;
  }

  /// As booleans or floats.
  Tensor read_mask() {
    const DataType type = spec(kMask).type;
    const bool is_usable = type == DataType::kBool || type == DataType::kFloat16 ||
                           type == DataType::kBFloat16 || type == DataType::kFloat32;
    return as(input(kMask), type, is_usable ? type : sum_type_);
  }

  [[nodiscard]] bool mask_is_boolean() const { return spec(kMask).type == DataType::kBool; }

  /// (B, 1, 1, 1), clamped as `Graph::attention` clamps them.
  Tensor clamped_lengths() {
    const Tensor lengths = graph_.reshape(*lengths_, {batch_, 1, 1, 1});
    const Tensor positive = apply(Pointwise::kMax, {lengths, graph_.constant(0, DataType::kInt64)});
    return apply(Pointwise::kMin, {positive, recipe_.integer(problem_.reached)});
  }

  /// Which keys the lengths and the window leave, unless that is all.
  std::optional<Tensor> visible_by_position() {
    if (!lengths_ && !problem_.left && !problem_.right) return std::nullopt;
    std::optional<Tensor> visible;
    const auto require = [&](Pointwise comparison, Tensor first, Tensor second) {
      const Tensor holds = apply(comparison, {first, second});
      visible = visible ? apply(Pointwise::kLogicalAnd, {*visible, holds}) : holds;
    };
    const Tensor key = positions({1, 1, 1, problem_.reached}, 3);
    if (lengths_) require(Pointwise::kLess, key, clamped_lengths());
    if (!problem_.left && !problem_.right) return visible;
    const Tensor offset = lengths_
                              ? apply(Pointwise::kSub, {clamped_lengths(), recipe_.integer(rows_)})
                              : recipe_.integer(problem_.past);
    const Tensor diagonal = apply(Pointwise::kAdd, {positions({1, 1, rows_, 1}, 2), offset});
    const Tensor distance = apply(Pointwise::kSub, {key, diagonal});
    if (problem_.left) {
      require(Pointwise::kGreaterEqual, distance, recipe_.integer(-*problem_.left));
    }
    if (problem_.right) require(Pointwise::kLessEqual, distance, recipe_.integer(*problem_.right));
    return visible;
  }

  Tensor hide(Tensor scores, Tensor visible) {
    return apply(Pointwise::kSelect, {scores, graph_.constant(kHidden), visible});
  }

  /// ONNX's diagonal starts at the end of the past, which need be neither of Treadle's. A window
  /// around it is also one around Treadle's, if it still holds that. Returns whether it does.
  bool set_window(AttentionOptions& options, Diagonal diagonal) const {
    const std::int64_t start = diagonal == Diagonal::kTopLeft ? 0 : problem_.reached - rows_;
    const std::int64_t shift = lengths_ ? 0 : problem_.past - start;
    if (problem_.left.value_or(shift) < shift || problem_.right.value_or(-shift) < -shift) {
      return false;
    }
    options.diagonal = diagonal;
    if (problem_.left) options.window_left = *problem_.left - shift;
    if (problem_.right) options.window_right = *problem_.right + shift;
    return true;
  }

  void add_attention() {
    AttentionOptions options = {.scale = problem_.scale,
                                .softcap = problem_.softcap,
                                .kv_lengths = lengths_,
                                .bias = mask_};
    if (!set_window(options, Diagonal::kBottomRight) && !set_window(options, Diagonal::kTopLeft)) {
      const Tensor visible = visible_by_position().value();
      options.bias = !mask_              ? visible
                     : mask_is_boolean() ? apply(Pointwise::kLogicalAnd, {*mask_, visible})
                                         : hide(*mask_, visible);
    }
    const auto operand = [&](Tensor tensor, const Dims& dims) {
      return pad(tensor, type_, dims, widened(dims[3]), 0);
    };
    const std::int64_t keys = problem_.reached;
    const Tensor q = operand(q_, {batch_, heads_, rows_, qk_size_});
    const Tensor k = operand(reached(k_, 2), {batch_, kv_heads_, keys, qk_size_});
    const Tensor v = operand(reached(v_, 2), {batch_, kv_heads_, keys, v_size_});
    Tensor y = graph_.attention(q, k, v, options).output;
    if (widened(v_size_) != v_size_) y = graph_.slice(y, {{}, {}, {}, {0, v_size_}});
    output(kOutput, as(y, type_, spec(kOutput).type));
  }

  /// Of (B, Hq, Sq, depth) and (B, Hkv, depth, columns). The heads of a group become more rows.
  Tensor grouped_product(Tensor a, Tensor b, std::int64_t depth, std::int64_t columns) {
    const Tensor rows = graph_.reshape(a, {batch_, kv_heads_, heads_ / kv_heads_ * rows_, depth});
    return graph_.reshape(graph_.matmul(rows, b), {batch_, heads_, rows_, columns});
  }

  /// A row that sees no key gets zeros.
  Tensor softmax(Tensor scores) {
    const Tensor zero = graph_.constant(0);
    const Tensor most = graph_.reduce(Reduction::kMax, scores, {3});
    const Tensor is_empty = apply(Pointwise::kEqual, {most, graph_.constant(kHidden)});
    const Tensor shift = apply(Pointwise::kSelect, {zero, most, is_empty});
    const Tensor terms = apply(Pointwise::kExp, {apply(Pointwise::kSub, {scores, shift})});
    const Tensor sum = graph_.reduce(Reduction::kSum, terms, {3});
    return apply(Pointwise::kDiv, {terms, apply(Pointwise::kMax, {sum, graph_.constant(1)})});
  }

  void add_scores(bool makes_output) {
    // Returns whether nothing needs the steps after this one.
    const auto finish = [&](ScoreStage stage, Tensor scores, std::int64_t keys, double rest) {
      if (!has(kScores) || problem_.stage != stage) return false;
      const DataType type = spec(kScores).type;
      output(kScores,
             pad(copy(scores, type), type, {batch_, heads_, rows_, keys}, problem_.total, rest));
      return !makes_output;
    };
    const Tensor products =
        grouped_product(q_, graph_.transpose(k_, {0, 1, 3, 2}), qk_size_, problem_.total);
    Tensor scores = apply(Pointwise::kMul, {products, recipe_.real(problem_.scale, sum_type_)});
    if (finish(ScoreStage::kScaled, scores, problem_.total, 0)) return;

    if (problem_.softcap) {
      const Tensor cap = recipe_.real(*problem_.softcap, sum_type_);
      const Tensor squashed = apply(Pointwise::kTanh, {apply(Pointwise::kDiv, {scores, cap})});
      scores = apply(Pointwise::kMul, {squashed, cap});
    }
    if (finish(ScoreStage::kCapped, scores, problem_.total, 0)) return;

    scores = reached(scores, 3);
    if (mask_) {
      scores = mask_is_boolean() ? hide(scores, *mask_) : apply(Pointwise::kAdd, {scores, *mask_});
    }
    if (const auto visible = visible_by_position()) scores = hide(scores, *visible);
    if (finish(ScoreStage::kMasked, scores, problem_.reached, kHidden)) return;

    const Tensor weights = softmax(scores);
    if (finish(ScoreStage::kWeights, weights, problem_.reached, 0)) return;

    Tensor values = reached(v_, 2);
    if (lengths_) {
      // Rows past a length may hold NaN, which a weight of 0 would not remove.
      const Tensor row = positions({1, 1, problem_.reached, 1}, 2);
      const Tensor is_used = apply(Pointwise::kLess, {row, clamped_lengths()});
      values = graph_.pointwise(Pointwise::kSelect, {values, graph_.constant(0), is_used}, {type_});
    }
    const Tensor y =
        grouped_product(as(weights, sum_type_, type_), values, problem_.reached, v_size_);
    output(kOutput, copy(y, spec(kOutput).type));
  }

  Recipe& recipe_;
  Graph& graph_;
  const AttentionProblem& problem_;
  Device device_;
  std::int64_t batch_, heads_, rows_, qk_size_, kv_heads_, v_size_;
  /// That of `q_`, `k_` and `v_`, and that of their products.
  DataType type_, sum_type_;
  Tensor q_, k_, v_;
  std::optional<Tensor> mask_, lengths_;
};

}  // namespace

void describe_attention(Recipe& recipe, const AttentionProblem& problem, Device device) {
  AttentionGraph(recipe, problem, device).describe();
}

}  // namespace treadle::onnx
