// Pointwise operations, reductions and views.
#include <algorithm>
#include <span>
#include <utility>

#include "lowering.h"

namespace treadle::cudnn {
namespace {

using support::refuse;
using Tensors = std::vector<Tensor>;

std::optional<Pointwise> pointwise_named(std::string_view operation) {
  using enum Pointwise;
  // clang-format off
  static constexpr std::pair<std::string_view, Pointwise> kNames[] = {
      {"identity", kIdentity}, {"abs", kAbs}, {"neg", kNeg}, {"ceil", kCeil}, {"floor", kFloor},
      {"exp", kExp}, {"log", kLog}, {"sqrt", kSqrt}, {"rsqrt", kRsqrt}, {"reciprocal", kReciprocal},
      {"sin", kSin}, {"cos", kCos}, {"tan", kTan}, {"erf", kErf}, {"logical_not", kLogicalNot},
      {"relu", kRelu}, {"relu_backward", kReluBackward},
      {"tanh", kTanh}, {"tanh_backward", kTanhBackward},
      {"sigmoid", kSigmoid}, {"sigmoid_backward", kSigmoidBackward},
      {"elu", kElu}, {"elu_backward", kEluBackward},
      {"gelu", kGelu}, {"gelu_backward", kGeluBackward},
      {"gelu_approx_tanh", kGeluTanh}, {"gelu_approx_tanh_backward", kGeluTanhBackward},
      {"softplus", kSoftplus}, {"softplus_backward", kSoftplusBackward},
      {"swish", kSwish}, {"swish_backward", kSwishBackward},
      {"add", kAdd}, {"sub", kSub}, {"mul", kMul}, {"div", kDiv}, {"add_square", kAddSquare},
      {"max", kMax}, {"min", kMin}, {"mod", kMod}, {"pow", kPow},
      {"logical_and", kLogicalAnd}, {"logical_or", kLogicalOr}, {"binary_select", kSelect},
      {"cmp_eq", kEqual}, {"cmp_neq", kNotEqual}, {"cmp_gt", kGreater}, {"cmp_ge", kGreaterEqual},
      {"cmp_lt", kLess}, {"cmp_le", kLessEqual}};
  // clang-format on
  for (const auto& [name, own] : kNames) {
    if (name == operation) return own;
  }
  return std::nullopt;
}

bool is_integer(DataType type) {
  return type == DataType::kInt8 || type == DataType::kUInt8 || type == DataType::kInt32 ||
         type == DataType::kInt64;
}

/// The type that an argument must take for Treadle to compute as the caller asked.
DataType computed_as(fe::DataType_t compute, DataType type) {
  if (type == DataType::kBool) return type;
  if (compute == fe::DataType_t::DOUBLE) return DataType::kFloat64;
  if (compute == fe::DataType_t::INT64) return DataType::kInt64;
  if (compute == fe::DataType_t::INT32) return is_integer(type) ? type : DataType::kInt32;
  return compute == fe::DataType_t::FLOAT && is_integer(type) ? DataType::kFloat32 : type;
}

Tensor as_computed(Lowering& lowering, Index index, Tensor tensor) {
  const DataType held = lowering.held_type(index);
  const DataType wanted = computed_as(lowering.compute_type(), held);
  return wanted == held ? tensor : lowering.cast(tensor, wanted);
}

/// Scalars keep rank 0 unless `needs_dims`.
Tensors read_arguments(Lowering& lowering, Pointwise operation, const std::vector<Index>& arguments,
                       bool needs_dims) {
  // One real argument makes the whole operation real. Converting the others too would, in a
  // score_mod, cost a kernel for each.
  const auto is_score = [&lowering](Index index) { return lowering.depends_on_scores(index); };
  const std::span values(arguments.data(), std::min<std::size_t>(arguments.size(), 2));
  const bool only_scores =
      lowering.compute_type() == fe::DataType_t::FLOAT && std::ranges::any_of(values, is_score);
  Tensors inputs;
  for (const Index index : arguments) {
    const bool is_mask = operation == Pointwise::kSelect && inputs.size() == 2;
    const Tensor tensor = needs_dims ? lowering.read(index) : lowering.read_for_broadcast(index);
    inputs.push_back(is_mask || (only_scores && !is_score(index))
                         ? tensor
                         : as_computed(lowering, index, tensor));
  }
  return inputs;
}

/// Rounding every score to 16 bits would cost time, and gain nothing.
DataType score_type(DataType declared) {
  return declared == DataType::kFloat16 || declared == DataType::kBFloat16 ? DataType::kFloat32
                                                                           : declared;
}

int axis_of(std::optional<std::int64_t> axis) {
  if (!axis) missing("axis is not set");
  if (*axis < 0 || *axis >= std::int64_t{kLongestList}) refuse("there is no axis ", *axis);
  return static_cast<int>(*axis);
}

/// Those of the first argument with the result's dims, gaps and all: callers write in place.
Dims inherited_strides(Lowering& lowering, const std::vector<Index>& arguments,
                       const TensorSpec& result) {
  for (const Index index : arguments) {
    const TensorEntry& argument = lowering.entry(index);
    if (argument.dims == result.dims && std::ranges::count(argument.strides, 0) == 0)
      return argument.strides;
  }
  return result.strides;
}

void lower_pointwise(Lowering& lowering) {
  const Pointwise operation = pointwise_named(lowering.operation()).value();
  const Index result = lowering.output("OUT_0");
  std::vector<Index> arguments = lowering.numbered_inputs();
  // cuDNN's own samples give IDENTITY its argument twice.
  if (operation == Pointwise::kIdentity && arguments.size() == 2 && arguments[0] == arguments[1]) {
    arguments.pop_back();
  }
  const auto swish_beta = lowering.number("swish_beta");
  PointwiseOptions options = {.type = lowering.declared_type(result),
                              .negative_slope = lowering.number("negative_slope"),
                              .lower_clip = lowering.number("lower_clip"),
                              .upper_clip = lowering.number("upper_clip"),
                              .alpha = lowering.number("elu_alpha"),
                              .beta = swish_beta ? swish_beta : lowering.number("softplus_beta")};
  const auto build = [&](Graph& graph, const Tensors& inputs) {
    return graph.pointwise(operation, inputs, options);
  };
  const auto is_score = [&lowering](Index index) { return lowering.depends_on_scores(index); };
  if (std::ranges::any_of(arguments, is_score)) {
    const DataType type = score_type(lowering.declared_type(result));
    options.type = type;
    lowering.define_score(
        result, build(lowering.graph(), read_arguments(lowering, operation, arguments, false)),
        type);
    return;
  }
  TensorSpec spec = lowering.infer(arguments, build);
  // Scalars of rank 0 suffice where another argument brings all the axes.
  const bool needs_dims = std::ranges::none_of(arguments, [&](Index index) {
    const Dims& dims = lowering.entry(index).dims;
    return dims.size() == spec.dims.size() && element_count(dims) != 1;
  });
  const Tensors inputs = read_arguments(lowering, operation, arguments, needs_dims);
  const Dims strides = inherited_strides(lowering, arguments, spec);
  lowering.define(result, {build(lowering.graph(), inputs), spec.type, spec.dims, strides});
}

void lower_index(Lowering& lowering) {
  const int axis = axis_of(lowering.integer("axis"));
  if (const Index like = lowering.input("0"); lowering.depends_on_scores(like)) {
    // Any wider type holds a position too, and each reader converts it as it computes.
    const Tensor position = lowering.graph().index(lowering.read_for_broadcast(like), axis);
    lowering.define_score(lowering.output("OUT_0"), position, DataType::kInt32);
    return;
  }
  const auto build = [&](Graph& graph, const Tensors& inputs) {
    return graph.index(inputs[0], axis);
  };
  lowering.define("OUT_0", lowering.apply({lowering.input("0")}, build));
}

void lower_reduction(Lowering& lowering) {
  const auto mode = lowering.integer("mode");
  if (!mode) missing("mode is not set");
  if (*mode < 1 || *mode > static_cast<int>(fe::ReductionMode_t::MUL_NO_ZEROS)) {
    refuse("mode is ", *mode, ", which is not a member of ReductionMode_t");
  }
  const Index input = lowering.input("input");
  const Index result = lowering.output("Y");
  const Tensor tensor = as_computed(lowering, input, lowering.read(input));
  const Dims& from = lowering.entry(input).dims;
  const Dims& to = lowering.entry(result).dims;
  if (to.empty()) missing("the result has no dims; set to 1 those that are reduced");
  std::vector<int> axes;
  Dims dims = from;
  for (std::size_t axis = 0; axis < std::min(from.size(), to.size()); ++axis) {
    if (to[axis] != 1) continue;
    axes.push_back(static_cast<int>(axis));
    dims[axis] = 1;
  }
  const DataType type = lowering.declared_type(result);
  // Both enumerations have one order, after NOT_SET.
  const Tensor reduced =
      lowering.graph().reduce(static_cast<Reduction>(*mode - 1), tensor, axes, type);
  lowering.define(result, {reduced, type, dims, channels_last(dims)});
}

/// A view keeps its argument's type, unless the caller set another.
void define_view(Lowering& lowering, Index input, Result result) {
  TensorEntry& tensor = lowering.entry(lowering.output("Y"));
  if (tensor.type == fe::DataType_t::NOT_SET) tensor.type = lowering.entry(input).type;
  lowering.define("Y", std::move(result));
}

void lower_reshape(Lowering& lowering) {
  const Index input = lowering.input("input");
  const Tensor tensor = lowering.read(input);
  const TensorEntry& from = lowering.entry(input);
  TensorEntry& to = lowering.entry(lowering.output("Y"));
  if (to.dims.empty()) missing("the result has no dims; set them");
  if (to.strides.empty()) to.strides = channels_last(to.dims);
  if (element_count(from.dims) != element_count(to.dims)) {
    refuse(label_of(from), " has dims ", from.dims, " and cannot be reshaped to ", to.dims);
  }
  const Tensor reshaped = lowering.flag("logical")
                              ? lowering.graph().reshape(tensor, to.dims)
                              : reinterpret(lowering.graph(), tensor, from, to);
  define_view(lowering, input, {reshaped, lowering.held_type(input), to.dims, {}});
}

void lower_slice(Lowering& lowering) {
  const Dims starts = lowering.list("starts").value_or(Dims());
  const Dims stops = lowering.list("stops").value_or(Dims());
  Dims steps = lowering.list("steps").value_or(Dims());
  if (stops.size() != starts.size() || steps.size() > starts.size()) {
    refuse("the starts ", starts, ", stops ", stops, " and steps ", steps, " do not pair up");
  }
  steps.resize(starts.size(), 1);
  std::vector<Slice> slices;
  for (std::size_t axis = 0; axis < starts.size(); ++axis) {
    if (steps[axis] < 1) refuse("the steps are ", steps, "; each must be positive");
    slices.push_back({starts[axis], stops[axis], steps[axis]});
  }
  const Index input = lowering.input("input");
  Result result = lowering.apply(
      {input}, [&](Graph& graph, const Tensors& inputs) { return graph.slice(inputs[0], slices); });
  result.strides = lowering.entry(input).strides;
  for (std::size_t axis = 0; axis < steps.size(); ++axis) {
    if (result.dims[axis] > 1) result.strides[axis] *= steps[axis];
  }
  define_view(lowering, input, std::move(result));
}

void lower_transpose(Lowering& lowering) {
  const auto given = lowering.list("permutation");
  if (!given) missing("permutation is not set");
  std::vector<int> axes;
  for (const std::int64_t axis : *given) axes.push_back(axis_of(axis));
  const Index input = lowering.input("input");
  Result result = lowering.apply({input}, [&](Graph& graph, const Tensors& inputs) {
    return graph.transpose(inputs[0], axes);
  });
  for (std::size_t axis = 0; axis < axes.size(); ++axis) {
    result.strides[axis] = lowering.entry(input).strides[axes[axis]];
  }
  define_view(lowering, input, std::move(result));
}

void lower_concatenate(Lowering& lowering) {
  const int axis = axis_of(lowering.integer("axis"));
  // It allows cuDNN to spare a copy, and changes no result.
  lowering.integer("in_place_index");
  const auto build = [&](Graph& graph, const Tensors& inputs) {
    return graph.concatenate(inputs, axis);
  };
  lowering.define("Y", lowering.apply(lowering.numbered_inputs(), build));
}

void refuse_unset_mode(Lowering& /*lowering*/) { missing("mode is not set"); }

}  // namespace

Rule fusible_rule(std::string_view operation) {
  if (operation == "pointwise") return refuse_unset_mode;
  if (operation == "gen_index") return lower_index;
  if (operation == "reduction") return lower_reduction;
  if (operation == "reshape") return lower_reshape;
  if (operation == "slice") return lower_slice;
  if (operation == "transpose") return lower_transpose;
  if (operation == "concatenate") return lower_concatenate;
  return pointwise_named(operation) ? lower_pointwise : nullptr;
}

}  // namespace treadle::cudnn
