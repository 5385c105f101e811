#include "planner/norms.h"

#include <algorithm>
#include <utility>

#include "graph/arithmetic_types.h"

namespace treadle::planner {
namespace {

using graph::Dims;
using graph::FusibleNode;
using graph::NormBackwardNode;
using graph::NormNode;
using std::int64_t;
using enum Pointwise;

// About the longest row that a chain holds, in a block of a GPU or in the CPU's cache.
constexpr int64_t kLongestHeldRow = 1 << 16;

struct Moments {
  std::optional<Tensor> mean;
  Tensor variance;
};

/// Adds the fusible nodes that stand for one norm.
class Rewriter {
 public:
  Rewriter(Graph::State& graph, Tensor x, const std::vector<int>& axes)
      : graph_(graph), x_(spec(x)), type_(graph::held_as(x_.type)), axes_(axes) {
    const Dims kept = graph::statistics_dims({}, x_.dims, axes);
    for (std::size_t axis = 0; axis < kept.size(); ++axis) {
      if (kept[axis] == x_.dims[axis]) continue;
      count_ *= x_.dims[axis];
      span_ += (x_.dims[axis] - 1) * x_.strides[axis];
    }
  }

  void add(const NormNode& node) {
    const auto& [x, options, result] = node;
    const NormStatistics statistics = options.statistics ? *options.statistics : *result.statistics;
    if (!options.statistics) {
      const Moments moments = add_moments(x, statistics.mean);
      store(call(kRsqrt, {call(kAdd, {moments.variance, scalar(options.epsilon)})}),
            statistics.inv_std);
      if (options.running) add_running(node, moments);
    }
    Tensor y = normalised(x, statistics);
    if (options.scale) y = call(kMul, {y, *options.scale});
    if (options.bias) y = call(kAdd, {y, *options.bias});
    assign(y, result.output);
  }

  void add(const NormBackwardNode& node) {
    const auto& [inputs, options, result] = node;
    const Tensor unit = normalised(inputs.x, inputs.statistics);
    if (is_needed(result.x) && !is_held() && count_ > 0 && is_same_along_rows(inputs.scale) &&
        is_same_along_rows(result.bias)) {
      return add_from_two_means(node, unit);
    }
    if (is_needed(result.x)) {
      const Tensor scaled =
          inputs.scale ? call(kMul, {inputs.grad_output, *inputs.scale}) : inputs.grad_output;
      Tensor rest = call(kSub, {scaled, call(kMul, {unit, mean_of(call(kMul, {scaled, unit}))})});
      if (inputs.statistics.mean) rest = call(kSub, {rest, mean_of(scaled)});
      assign(call(kMul, {rest, inputs.statistics.inv_std}), result.x);
    }
    if (is_needed(result.scale)) sum_into(call(kMul, {inputs.grad_output, unit}), *result.scale);
    if (is_needed(result.bias)) sum_into(call(kIdentity, {inputs.grad_output}), *result.bias);
  }

 private:
  [[nodiscard]] const TensorSpec& spec(Tensor tensor) const {
    return graph_.tensors[tensor.id].spec;
  }

  [[nodiscard]] bool is_needed(std::optional<Tensor> result) const {
    return result && graph_.tensors[result->id].is_needed();
  }

  [[nodiscard]] bool is_held() const { return span_ == count_ && count_ <= kLongestHeldRow; }

  /// The axes of x along which a tensor is broadcast.
  [[nodiscard]] std::vector<int> broadcast_axes(Tensor tensor) const {
    Dims dims = spec(tensor).dims;
    dims.insert(dims.begin(), x_.dims.size() - dims.size(), 1);
    std::vector<int> axes;
    for (int axis = 0; axis < std::ssize(dims); ++axis) {
      if (dims[axis] == 1) axes.push_back(axis);
    }
    return axes;
  }

  [[nodiscard]] bool is_same_along_rows(std::optional<Tensor> tensor) const {
    if (!tensor) return true;
    const std::vector<int> same = broadcast_axes(*tensor);
    return std::ranges::all_of(axes_, [&](int axis) {
      return std::ranges::count(same, graph::checked_axis(axis, {}, x_.dims)) > 0;
    });
  }

  /// With one scale and one bias for a whole row, their gradients follow from the means that the
  /// gradient of x needs anyway.
  void add_from_two_means(const NormBackwardNode& node, Tensor unit) {
    const NormBackwardInputs& inputs = node.inputs;
    const NormGradients& result = node.result;
    const Tensor slope = mean_of(call(kMul, {inputs.grad_output, unit}));
    std::optional<Tensor> level;
    if (inputs.statistics.mean || is_needed(result.bias)) level = mean_of(inputs.grad_output);
    Tensor rest = call(kSub, {inputs.grad_output, call(kMul, {unit, slope})});
    if (inputs.statistics.mean) rest = call(kSub, {rest, *level});
    Tensor factor = inputs.statistics.inv_std;
    if (inputs.scale) factor = call(kMul, {factor, *inputs.scale});
    assign(call(kMul, {rest, factor}), result.x);

    const auto add_up = [&](Tensor means, Tensor gradient) {
      const Tensor sums = call(kMul, {means, launch_number(count_)});
      const Dims dims = spec(gradient).dims;
      if (graph::element_count({}, dims) != graph::element_count({}, spec(sums).dims)) {
        return sum_into(sums, gradient);
      }
      assign(add(graph::Reshape{dims}, {sums}), gradient);
    };
    if (is_needed(result.scale)) add_up(slope, *result.scale);
    if (is_needed(result.bias)) add_up(*level, *result.bias);
  }

  Tensor add(FusibleNode::Kind kind, std::vector<Tensor> arguments) {
    const FusibleNode node =
        graph::add_fusible(graph_.tensors, std::move(kind), std::move(arguments));
    graph::describe(node, graph_.tensors);
    return graph_.add(node);
  }

  Tensor call(Pointwise operation, std::vector<Tensor> arguments,
              std::optional<DataType> type = {}) {
    return add(graph::PointwiseCall{operation, {type.value_or(type_)}}, std::move(arguments));
  }

  Tensor mean_of(Tensor values, std::optional<DataType> type = {}) {
    return add(graph::Reduce{Reduction::kMean, axes_, type.value_or(type_)}, {values});
  }

  Tensor scalar(const Scalar& value) {
    if (const auto* tensor = std::get_if<Tensor>(&value)) return add(graph::Reshape{}, {*tensor});
    return graph::add_constant(graph_.tensors, std::get<double>(value), type_);
  }

  /// A number that comes with each launch, where a constant would compile a kernel for each size.
  Tensor launch_number(int64_t value) {
    const Tensor range = graph_.tensors.add(
        {.spec = {.dims = {value + 1}}, .storage = graph::Storage::kIntermediate});
    const Tensor positions = add(graph::Index{0, DataType::kInt64}, {range});
    return call(kIdentity, {add(graph::Slices{{{.start = value}}}, {positions})});
  }

  // These three give a value to a result that validation has described.

  void assign(Tensor value, Tensor result) {
    graph_.add(FusibleNode{graph::PointwiseCall{kIdentity, {spec(result).type}}, {value}, result});
  }

  /// Computed once for each of its own elements, and not again for each element of x.
  void store(Tensor value, Tensor result) {
    graph_.add(FusibleNode{graph::Concatenate{0}, {call(kIdentity, {value})}, result});
  }

  void sum_into(Tensor values, Tensor result) {
    graph_.add(
        FusibleNode{graph::Reduce{Reduction::kSum, broadcast_axes(result), {}}, {values}, result});
  }

  Tensor normalised(Tensor x, const NormStatistics& statistics) {
    const Tensor centred = statistics.mean ? call(kSub, {x, *statistics.mean}) : x;
    return call(kMul, {centred, statistics.inv_std});
  }

  /// Also gives the result `mean` its value.
  Moments add_moments(Tensor x, std::optional<Tensor> mean) {
    constexpr DataType kWide = DataType::kFloat64;
    if (!mean || is_held() || type_ == kWide) {
      if (mean) graph_.add(FusibleNode{graph::Reduce{Reduction::kMean, axes_, {}}, {x}, *mean});
      const Tensor centred = mean ? call(kSub, {x, *mean}) : x;
      return {mean, mean_of(call(kMul, {centred, centred}))};
    }
    // This saves a pass over memory. The subtraction cancels, which float64 has the bits to spare
    // for.
    const Tensor wide = call(kIdentity, {x}, kWide);
    const Tensor first = mean_of(wide, kWide);
    const Tensor second = mean_of(call(kMul, {wide, wide}, kWide), kWide);
    const Tensor variance = call(kSub, {second, call(kMul, {first, first}, kWide)});
    store(first, *mean);
    return {first, call(kMax, {variance, scalar(0.0)})};
  }

  void add_running(const NormNode& node, const Moments& moments) {
    const RunningStatistics& running = *node.options.running;
    const Tensor momentum = scalar(running.momentum);
    const auto blend = [&](Tensor old, Tensor fresh, Tensor result) {
      const Tensor kept = call(kMul, {call(kSub, {scalar(1.0), momentum}), old});
      const Tensor sum = call(kAdd, {kept, call(kMul, {momentum, fresh})});
      assign(add(graph::Reshape{spec(result).dims}, {sum}), result);
    };
    const Tensor correction =
        call(kDiv, {launch_number(count_), launch_number(std::max<int64_t>(count_ - 1, 1))});
    blend(running.mean, *moments.mean, *node.result.running_mean);
    blend(running.variance, call(kMul, {moments.variance, correction}),
          *node.result.running_variance);
  }

  Graph::State& graph_;
  const TensorSpec& x_;
  /// Of the arithmetic.
  DataType type_;
  const std::vector<int>& axes_;
  /// The elements that share their statistics, and those from the first of them to the last.
  int64_t count_ = 1, span_ = 1;
};

}  // namespace

bool is_norm(const graph::Operations::Node& node) {
  return std::holds_alternative<NormNode>(node) || std::holds_alternative<NormBackwardNode>(node);
}

Schedule split_with_norms(const Graph::State& graph) {
  if (std::ranges::none_of(graph.nodes, is_norm)) return split(graph);

  Graph::State plain = {graph.tensors, {}, {}};
  std::vector<int> origins;
  for (int index = 0; index < std::ssize(graph.nodes); ++index) {
    const graph::Operations::Node& node = graph.nodes[index];
    if (const auto* norm = std::get_if<NormNode>(&node)) {
      Rewriter(plain, norm->x, norm->options.axes).add(*norm);
    } else if (const auto* backward = std::get_if<NormBackwardNode>(&node)) {
      Rewriter(plain, backward->inputs.x, backward->options.axes).add(*backward);
    } else {
      plain.nodes.push_back(node);
    }
    plain.problems.resize(plain.nodes.size(), graph.problems[index]);
    origins.resize(plain.nodes.size(), index);
  }

  Schedule schedule = split(plain);
  for (Step& step : schedule.steps) {
    for (int& node : step.nodes) node = origins[node];
    step.nodes.erase(std::unique(step.nodes.begin(), step.nodes.end()), step.nodes.end());
  }
  std::vector<TensorSpec> added;
  for (int id = graph.tensors.size(); id < plain.tensors.size(); ++id) {
    added.push_back(plain.tensors[id].spec);
  }
  schedule.temporaries.insert(schedule.temporaries.begin(), added.begin(), added.end());
  return schedule;
}

}  // namespace treadle::planner
