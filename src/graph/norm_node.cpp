#include "graph/norm_node.h"

#include <array>
#include <cmath>
#include <limits>
#include <utility>

#include "graph/arithmetic_types.h"
#include "graph/fusible_node.h"
#include "graph/operands.h"
#include "graph/results.h"
#include "support/text.h"

namespace treadle::graph {
namespace {

using support::refuse;

std::optional<Tensor> tensor_in(const Scalar& scalar) {
  const auto* tensor = std::get_if<Tensor>(&scalar);
  return tensor != nullptr ? std::optional(*tensor) : std::nullopt;
}

void mark_as_consumed(TensorTable& tensors, const std::vector<TensorUse>& uses) {
  for (const auto& [role, tensor] : uses) {
    if (tensor) tensors.check_handle(*tensor, role);
  }
  for (const auto& [role, tensor] : uses) {
    if (tensor) tensors[tensor->id].is_consumed = true;
  }
}

std::optional<Tensor> add_result_if(TensorTable& tensors, bool is_present) {
  return is_present ? std::optional(add_result(tensors)) : std::nullopt;
}

std::vector<Tensor> those_present(std::initializer_list<std::optional<Tensor>> tensors) {
  std::vector<Tensor> present;
  for (const auto& tensor : tensors) {
    if (tensor) present.push_back(*tensor);
  }
  return present;
}

/// Checks the tensors of one node against its x.
class Checker {
 public:
  Checker(TensorTable& tensors, Tensor x, const std::vector<int>& axes)
      : tensors_(tensors),
        x_(floats(x, "x")),
        statistics_dims_(statistics_dims(x_.label, x_.spec.dims, axes)) {}

  [[nodiscard]] const TensorSpec& x() const { return x_.spec; }

  Argument floats(Tensor tensor, std::string_view role) {
    const Argument argument = argument_of(tensors_, tensor, role);
    dense_operand(argument);
    require_float(argument);
    element_count(argument.label, argument.spec.dims);
    return argument;
  }

  void require_broadcast(const Label& label, const Dims& dims) const {
    Operand operand = {.dims = dims, .strides = dims};
    pad_to_rank(operand, x().dims.size());
    if (!broadcasts_to(operand, x().dims)) {
      refuse(label, " has dims ", dims, ", which do not broadcast to the ", x().dims, " of ",
             x_.label, "; counted from the last, each must be equal or 1");
    }
  }

  void check_parameter(std::optional<Tensor> tensor, std::string_view role) {
    if (!tensor) return;
    const Argument argument = floats(*tensor, role);
    require_broadcast(argument.label, argument.spec.dims);
  }

  void check_statistic(std::optional<Tensor> tensor, std::string_view role) {
    if (!tensor) return;
    const Argument argument = floats(*tensor, role);
    Operand operand = dense_operand(argument);
    pad_to_rank(operand, x().dims.size());
    if (operand.dims != statistics_dims_) {
      refuse(argument.label, " has dims ", argument.spec.dims, "; it must have those of ", x_.label,
             " with 1 for the normalised axes, ", statistics_dims_);
    }
  }

  void check_scalar(const Scalar& scalar, std::string_view role, double most, const char* range) {
    if (const auto tensor = tensor_in(scalar)) {
      const Argument argument = floats(*tensor, role);
      if (element_count(argument.label, argument.spec.dims) != 1) {
        refuse(argument.label, " has dims ", argument.spec.dims, "; it needs one element");
      }
    } else if (const double value = std::get<double>(scalar);
               std::isnan(value) || value < 0 || value > most) {
      refuse(role, " is ", value, "; it must be ", range);
    }
  }

  void describe(std::optional<Tensor> result, std::string_view role, DataType type,
                const Dims& dims, const TensorSpec& model) {
    if (!result) return;
    if (!is_real(type)) refuse(role, " is to have type ", name_of(type), "; it must be a float");
    describe_like(tensors_, *result, role, type, dims, model);
    tensors_[result->id].is_in_memory = false;
  }

  void describe_statistic(std::optional<Tensor> result, std::string_view role) {
    describe(result, role, held_as(x().type), statistics_dims_, x());
  }

  void describe_successor(std::optional<Tensor> result, std::string_view role, Tensor old) {
    const TensorSpec& spec = tensors_[old.id].spec;
    describe(result, role, spec.type, spec.dims, spec);
  }

 private:
  TensorTable& tensors_;
  Argument x_;
  Dims statistics_dims_;
};

}  // namespace

Dims statistics_dims(const Label& x, const Dims& dims, const std::vector<int>& axes) {
  if (axes.empty()) refuse("axes is empty; name at least one axis of ", x);
  Dims kept = dims;
  std::array<bool, kMaxRank> seen = {};
  for (const int given : axes) {
    const int axis = checked_axis(given, x, dims);
    if (std::exchange(seen[axis], true)) refuse("axes has ", axis, " twice; name each axis once");
    kept[axis] = 1;
  }
  return kept;
}

NormNode add_norm(TensorTable& tensors, Tensor x, const NormOptions& options) {
  std::vector<TensorUse> uses = {{"x", x},
                                 {"scale", options.scale},
                                 {"bias", options.bias},
                                 {"epsilon", tensor_in(options.epsilon)}};
  if (const auto& running = options.running) {
    uses.insert(uses.end(), {{"running.mean", running->mean},
                             {"running.variance", running->variance},
                             {"running.momentum", tensor_in(running->momentum)}});
  }
  if (const auto& given = options.statistics) {
    uses.insert(uses.end(),
                {{"statistics.mean", given->mean}, {"statistics.inv_std", given->inv_std}});
  }
  mark_as_consumed(tensors, uses);

  NormResult result = {add_result(tensors), {}, {}, {}};
  if (!options.statistics) {
    result.statistics = {add_result_if(tensors, options.subtract_mean), add_result(tensors)};
  }
  result.running_mean = add_result_if(tensors, options.running.has_value());
  result.running_variance = add_result_if(tensors, options.running.has_value());
  return {x, options, result};
}

NormBackwardNode add_norm_backward(TensorTable& tensors, const NormBackwardInputs& inputs,
                                   const NormBackwardOptions& options) {
  mark_as_consumed(tensors, {{"grad_output", inputs.grad_output},
                             {"x", inputs.x},
                             {"statistics.mean", inputs.statistics.mean},
                             {"statistics.inv_std", inputs.statistics.inv_std},
                             {"scale", inputs.scale}});
  return {inputs,
          options,
          {add_result(tensors), add_result_if(tensors, inputs.scale.has_value()),
           add_result_if(tensors, inputs.scale || options.bias_dims)}};
}

std::vector<Tensor> results_of(const NormNode& node) {
  const auto& [output, statistics, running_mean, running_variance] = node.result;
  if (!statistics) return {output};
  return those_present(
      {output, statistics->mean, statistics->inv_std, running_mean, running_variance});
}

std::vector<Tensor> results_of(const NormBackwardNode& node) {
  return those_present({node.result.x, node.result.scale, node.result.bias});
}

void describe(const NormNode& node, TensorTable& tensors) {
  const auto& [x, options, result] = node;
  Checker checker(tensors, x, options.axes);
  checker.check_parameter(options.scale, "scale");
  checker.check_parameter(options.bias, "bias");
  checker.check_scalar(options.epsilon, "epsilon", std::numeric_limits<float>::max(),
                       "finite and not negative");
  checker.describe(result.output, "output", options.type.value_or(checker.x().type),
                   checker.x().dims, checker.x());

  if (const auto& given = options.statistics) {
    if (given->mean.has_value() != options.subtract_mean) {
      refuse("statistics.mean is ", given->mean ? "given" : "absent", " but subtract_mean is ",
             given->mean ? "false" : "true", "; give a mean exactly when it is subtracted");
    }
    checker.check_statistic(given->mean, "statistics.mean");
    checker.check_statistic(given->inv_std, "statistics.inv_std");
  } else {
    checker.describe_statistic(result.statistics->mean, "mean");
    checker.describe_statistic(result.statistics->inv_std, "inv_std");
  }

  if (const auto& running = options.running) {
    if (options.statistics || !options.subtract_mean) {
      refuse("running statistics follow the mean and variance of x; with them, subtract_mean must ",
             "be true and statistics unset");
    }
    checker.check_statistic(running->mean, "running.mean");
    checker.check_statistic(running->variance, "running.variance");
    checker.check_scalar(running->momentum, "running.momentum", 1, "from 0 to 1");
    checker.describe_successor(result.running_mean, "running_mean", running->mean);
    checker.describe_successor(result.running_variance, "running_variance", running->variance);
  }
}

void describe(const NormBackwardNode& node, TensorTable& tensors) {
  const auto& [inputs, options, result] = node;
  Checker checker(tensors, inputs.x, options.axes);
  const TensorSpec& x = checker.x();
  const Argument gradient = checker.floats(inputs.grad_output, "grad_output");
  if (gradient.spec.dims != x.dims) {
    refuse(gradient.label, " has dims ", gradient.spec.dims, " but x has ", x.dims,
           "; they must be equal");
  }
  checker.check_statistic(inputs.statistics.mean, "statistics.mean");
  checker.check_statistic(inputs.statistics.inv_std, "statistics.inv_std");
  checker.check_parameter(inputs.scale, "scale");
  if (options.bias_dims) checker.require_broadcast({"the bias", {}}, *options.bias_dims);

  const TensorSpec& model = inputs.scale ? tensors[inputs.scale->id].spec : x;
  checker.describe(result.x, "grad_x", options.x_type.value_or(x.type), x.dims, x);
  checker.describe(result.scale, "grad_scale", options.scale_type.value_or(model.type), model.dims,
                   model);
  checker.describe(result.bias, "grad_bias", options.bias_type.value_or(model.type),
                   options.bias_dims.value_or(model.dims), model);
}

}  // namespace treadle::graph
