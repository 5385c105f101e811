// The norms, and the two halves of a batch norm that cuDNN fuses around convolutions.
#include <utility>

#include "lowering.h"

namespace treadle::cudnn {
namespace {

using support::refuse;

constexpr std::size_t kChannelAxis = 1;

/// The axes that the statistics are taken over, and the dims that are left.
struct Reduced {
  std::vector<int> axes;
  Dims dims;
};

template <class IsReduced>
Reduced reduce_where(const Dims& dims, IsReduced is_reduced) {
  Reduced reduced = {{}, dims};
  for (std::size_t axis = 0; axis < dims.size(); ++axis) {
    if (dims[axis] != 1 && !is_reduced(axis)) continue;
    reduced.axes.push_back(static_cast<int>(axis));
    reduced.dims[axis] = 1;
  }
  return reduced;
}

Reduced all_but_channels(const Dims& dims) {
  return reduce_where(dims, [](std::size_t axis) { return axis != kChannelAxis; });
}

Reduced forward_axes(const std::string& operation, const Dims& x, const Dims& scale) {
  if (operation.starts_with("batchnorm")) return all_but_channels(x);
  return reduce_where(x, [&](std::size_t axis) {
    if (operation == "instancenorm") return axis > kChannelAxis;
    // An adaptive norm has a scale for each batch entry.
    return scale[axis] != 1 && (axis > 0 || operation != "adalayernorm");
  });
}

/// cuDNN aligns dims from the first, and Treadle from the last, so the ranks must be equal.
Tensor read_like(Lowering& lowering, Index index, Index x) {
  const Tensor tensor = lowering.read(index);
  const TensorEntry& entry = lowering.entry(index);
  const TensorEntry& model = lowering.entry(x);
  if (entry.dims.size() != model.dims.size()) {
    refuse(label_of(entry), " has dims ", entry.dims, " and ", label_of(model), " has ", model.dims,
           "; they must have as many");
  }
  return tensor;
}

bool has_peers(Lowering& lowering) {
  // One entry is this GPU's own.
  lowering.optional_input("peer_stats.0");
  return lowering.optional_input("peer_stats.1").has_value();
}

std::optional<DataType> wanted_type(Lowering& lowering, const std::string& role) {
  const auto index = lowering.optional_output(role);
  return index ? std::optional(lowering.declared_type(*index)) : std::nullopt;
}

DataType arithmetic_type(Lowering& lowering, Index x) {
  return lowering.held_type(x) == DataType::kFloat64 ? DataType::kFloat64 : DataType::kFloat32;
}

void lower_norm(Lowering& lowering) {
  const std::string& operation = lowering.operation();
  const Index x = lowering.input("input");
  const Index scale = lowering.input("scale");
  const Tensor x_tensor = lowering.read(x);
  const TensorEntry& entry = lowering.entry(x);
  NormOptions options = {.subtract_mean = operation != "rmsnorm",
                         .scale = read_like(lowering, scale, x),
                         .type = wanted_type(lowering, "Y")};
  const Reduced reduced = forward_axes(operation, entry.dims, lowering.entry(scale).dims);
  options.axes = reduced.axes;
  if (const auto bias = lowering.optional_input("bias"))
    options.bias = read_like(lowering, *bias, x);
  if (operation == "batchnorm_inference") {
    options.statistics = {read_like(lowering, lowering.input("mean"), x),
                          read_like(lowering, lowering.input("inv_variance"), x)};
  } else {
    options.epsilon = lowering.read_for_broadcast(lowering.input("epsilon"));
  }
  if (!operation.starts_with("batchnorm") && !lowering.flag("phase"))
    missing("the phase is not set");
  const auto old_mean = lowering.optional_input("in_running_mean");
  if (old_mean) {
    options.running = {read_like(lowering, *old_mean, x),
                       read_like(lowering, lowering.input("in_running_var"), x),
                       lowering.read_for_broadcast(lowering.input("momentum"))};
  }

  const NormResult result = lowering.graph().norm(x_tensor, options);
  lowering.define("Y", {result.output, options.type.value_or(lowering.held_type(x)), entry.dims,
                        entry.strides});
  const auto define = [&](const char* role, std::optional<Tensor> tensor, DataType type) {
    if (tensor)
      lowering.define(role,
                      {*tensor, type, reduced.dims, strides_like(reduced.dims, entry.strides)});
  };
  if (result.statistics) {
    define("MEAN", result.statistics->mean, arithmetic_type(lowering, x));
    define("INV_VARIANCE", result.statistics->inv_std, arithmetic_type(lowering, x));
  }
  if (old_mean) {
    define("NEXT_RUNNING_MEAN", result.running_mean, lowering.held_type(*old_mean));
    define("NEXT_RUNNING_VAR", result.running_variance,
           lowering.held_type(lowering.input("in_running_var")));
  }
}

void lower_norm_backward(Lowering& lowering) {
  const bool is_rms = lowering.operation() == "rmsnorm_backward";
  const std::string scale_role = is_rms ? "Dscale" : "DSCALE";
  const std::string bias_role = is_rms ? "Dbias" : "DBIAS";
  const Index x = lowering.input("input");
  const Index scale = lowering.input("scale");
  const Index inv_std = lowering.input("inv_variance");
  const Tensor x_tensor = lowering.read(x);
  NormBackwardInputs inputs = {.grad_output = lowering.read(lowering.input("grad")),
                               .x = x_tensor,
                               .statistics = {{}, read_like(lowering, inv_std, x)},
                               .scale = read_like(lowering, scale, x)};
  if (!is_rms) inputs.statistics.mean = read_like(lowering, lowering.input("mean"), x);

  const auto is_reduced = [&](std::size_t axis) { return lowering.entry(inv_std).dims[axis] == 1; };
  const NormBackwardOptions options = {
      .axes = reduce_where(lowering.entry(x).dims, is_reduced).axes,
      .x_type = wanted_type(lowering, "DX"),
      .scale_type = wanted_type(lowering, scale_role),
      .bias_type = wanted_type(lowering, bias_role)};
  const NormGradients gradients = lowering.graph().norm_backward(inputs, options);
  const auto define = [&](const std::string& role, std::optional<Tensor> gradient,
                          std::optional<DataType> type, Index of) {
    const Dims& dims = lowering.entry(of).dims;
    if (gradient && type) lowering.define(role, {*gradient, *type, dims, channels_last(dims)});
  };
  define("DX", gradients.x, options.x_type, x);
  define(scale_role, gradients.scale, options.scale_type, scale);
  define(bias_role, gradients.bias, options.bias_type, scale);
}

void lower_batch_norm(Lowering& lowering) {
  (has_peers(lowering) ? lower_peer_norm : lower_norm)(lowering);
}

void lower_batch_norm_backward(Lowering& lowering) {
  (has_peers(lowering) ? lower_peer_norm_backward : lower_norm_backward)(lowering);
}

void lower_channel_sums(Lowering& lowering) {
  const Index x = lowering.input("input");
  const Tensor values = lowering.read(x);
  const auto [axes, dims] = all_but_channels(lowering.entry(x).dims);
  const DataType type = arithmetic_type(lowering, x);
  Graph& graph = lowering.graph();
  if (const auto sum = lowering.optional_output("SUM")) {
    lowering.define(
        *sum, {graph.reduce(Reduction::kSum, values, axes, type), type, dims, channels_last(dims)});
  }
  if (const auto sum = lowering.optional_output("SQ_SUM")) {
    const Tensor squares = graph.pointwise(Pointwise::kMul, {values, values}, {.type = type});
    lowering.define(*sum, {graph.reduce(Reduction::kSum, squares, axes, type), type, dims,
                           channels_last(dims)});
  }
}

/// Turns each channel's sums into the scale and the bias that normalise it. Each formula is a
/// function, since a graph may hold no unused operation.
void lower_batch_statistics(Lowering& lowering) {
  using enum Pointwise;
  const Index sum = lowering.input("sum");
  const DataType type = arithmetic_type(lowering, sum);
  for (const char* role : {"sq_sum", "scale", "bias", "epsilon", "count", "in_running_mean",
                           "in_running_var", "momentum"}) {
    lowering.optional_input(role);
  }
  const auto in = [&](const char* role) {
    return lowering.read_for_broadcast(lowering.input(role));
  };
  const auto of = [&](Pointwise operation, const std::vector<Tensor>& arguments) {
    return lowering.graph().pointwise(operation, arguments, {.type = type});
  };
  const auto mean = [&] { return of(kDiv, {lowering.read(sum), in("count")}); };
  const auto variance = [&] {
    const Tensor centre = mean();
    return of(kRelu,
              {of(kSub, {of(kDiv, {in("sq_sum"), in("count")}), of(kMul, {centre, centre})})});
  };
  const auto inv_std = [&] { return of(kRsqrt, {of(kAdd, {variance(), in("epsilon")})}); };
  const auto factor = [&] { return of(kMul, {in("scale"), inv_std()}); };
  const auto moved = [&](const char* role, Tensor to) {
    const Tensor old = in(role);
    return of(kAdd, {old, of(kMul, {in("momentum"), of(kSub, {to, old})})});
  };
  const auto define = [&](const char* role, const auto& formula) {
    const Dims& dims = lowering.entry(sum).dims;
    if (const auto index = lowering.optional_output(role))
      lowering.define(*index, {formula(), type, dims, channels_last(dims)});
  };
  define("MEAN", mean);
  define("INV_VARIANCE", inv_std);
  define("EQ_SCALE", factor);
  define("EQ_BIAS", [&] { return of(kSub, {in("bias"), of(kMul, {mean(), factor()})}); });
  define("NEXT_RUNNING_MEAN", [&] { return moved("in_running_mean", mean()); });
  define("NEXT_RUNNING_VAR", [&] {
    const Tensor freedom = of(kSub, {in("count"), lowering.graph().constant(1)});
    return moved("in_running_var", of(kMul, {variance(), of(kDiv, {in("count"), freedom})}));
  });
}

/// The gradients at a batch norm's scale and bias, and each channel's terms of the gradient at X,
/// which is `EQ_SCALE_DY * DY + EQ_SCALE_X * X + EQ_BIAS`.
void lower_batch_gradient_terms(Lowering& lowering) {
  using enum Pointwise;
  const Index x = lowering.input("input");
  const Reduced reduced = all_but_channels(lowering.entry(x).dims);
  const DataType type = arithmetic_type(lowering, x);
  for (const char* role : {"grad", "mean", "inv_variance", "scale"}) lowering.input(role);
  Graph& graph = lowering.graph();
  const auto in = [&](const char* role) { return read_like(lowering, lowering.input(role), x); };
  const auto of = [&](Pointwise operation, const std::vector<Tensor>& arguments) {
    return graph.pointwise(operation, arguments, {.type = type});
  };
  const auto total = [&](Reduction mode, bool is_weighted) {
    Tensor terms = in("grad");
    if (is_weighted) {
      terms =
          of(kMul, {terms, of(kMul, {of(kSub, {in("input"), in("mean")}), in("inv_variance")})});
    }
    return graph.reduce(mode, terms, reduced.axes, type);
  };
  const auto factor = [&] { return of(kMul, {in("scale"), in("inv_variance")}); };
  const auto slope = [&] { return of(kMul, {in("inv_variance"), total(Reduction::kMean, true)}); };
  const auto define = [&](const char* role, const auto& formula) {
    if (const auto index = lowering.optional_output(role))
      lowering.define(*index, {formula(), type, reduced.dims, channels_last(reduced.dims)});
  };
  define("DSCALE", [&] { return total(Reduction::kSum, true); });
  define("DBIAS", [&] { return total(Reduction::kSum, false); });
  define("EQ_SCALE_DY", factor);
  define("EQ_SCALE_X", [&] { return of(kNeg, {of(kMul, {factor(), slope()})}); });
  define("EQ_BIAS", [&] {
    const Tensor shift =
        of(kSub, {of(kMul, {slope(), in("mean")}), total(Reduction::kMean, false)});
    return of(kMul, {factor(), shift});
  });
}

}  // namespace

Rule norm_rule(std::string_view operation) {
  if (operation == "genstats") return lower_channel_sums;
  if (operation == "bn_finalize") return lower_batch_statistics;
  if (operation == "dbn_weight") return lower_batch_gradient_terms;
  if (operation == "batchnorm_inference") return lower_norm;
  if (operation == "batchnorm") return lower_batch_norm;
  if (operation == "batchnorm_backward") return lower_batch_norm_backward;
  for (const std::string norm : {"layernorm", "adalayernorm", "rmsnorm", "instancenorm"}) {
    if (operation == norm) return lower_norm;
    if (operation == norm + "_backward") return lower_norm_backward;
  }
  return nullptr;
}

}  // namespace treadle::cudnn
