// Convolution, pooling and their gradients, as `treadle._core` offers them.
//
// A window is a list of the strides, the dilations, the padding before and the padding after. It
// may have one entry of each, for every spatial dim. A layout is True for channels-last, or None
// for that of the operands.
#include "conv.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <array>

#include "activation.h"
#include "arguments.h"
#include "array_table.h"
#include "graph/arithmetic_types.h"
#include "graph/window.h"
#include "matmul.h"
#include "support/text.h"

namespace treadle::python {
namespace {

using List = std::vector<std::int64_t>;
using Layout = std::optional<bool>;

List spread_over(const Array& image, List values) {
  if (values.size() == 1) values.resize(image.rank() - 2, values[0]);
  return values;
}

WindowOptions window_on(const Array& image, const std::vector<List>& lists) {
  graph::check_image_dims({image.name, {}}, image.dims.vector());
  return {spread_over(image, lists.at(0)), spread_over(image, lists.at(1)),
          spread_over(image, lists.at(2)), spread_over(image, lists.at(3))};
}

PlanKey key_with(const char* operation, const ArrayTable& table, const std::vector<List>& lists) {
  PlanKey key(operation, table.arrays());
  for (const List& list : lists) {
    key.add(list.size());
    for (const std::int64_t value : list) key.add(value);
  }
  return key;
}

bool is_channels_last(const Array& array) {
  return array.strides[1] == 1 && array.dims[1] > 1 &&
         Shape(array.dims.begin() + 2, array.rank() - 2).product() > 1;
}

Slot allocate_image(Call& call, ArrayTable& table, const char* name, DataType type,
                    const List& list, bool channels_last) {
  const Shape dims(list.data(), static_cast<int>(list.size()));
  Shape strides = row_major_strides(dims);
  if (channels_last) {
    strides[1] = 1;
    strides.back() = dims[1];
    for (int axis = dims.rank() - 2; axis > 1; --axis) {
      strides[axis] = strides[axis + 1] * dims[axis + 1];
    }
  }
  return table.hold(call.result(nb::none(), {name, type, dims, strides, Access::kElements}));
}

List windows_of(const Array& x, std::int64_t channels, const List& taps,
                const WindowOptions& window) {
  return graph::dims_of_windows(x.dims.vector(), channels,
                                graph::window_axes(x.dims.vector(), taps, window));
}

DataType result_type(const Array& x, const Array& weight, bool is_real) {
  const bool x_is_wide = graph::is_float(x.type);
  if (x_is_wide && graph::is_float(weight.type) && x.type != weight.type) {
    support::refuse("x has type ", name_of(x.type), " and weight has ", name_of(weight.type),
                    ", but they must be alike unless one has 8 bits");
  }
  if (x_is_wide || graph::is_float(weight.type)) return x_is_wide ? x.type : weight.type;
  is_real = is_real || graph::is_real(x.type) || graph::is_real(weight.type);
  return is_real ? DataType::kFloat32 : DataType::kInt32;
}

/// Returns a list: the result and, with `keeps`, the argument of the activation.
nb::list conv(nb::handle x_object, nb::handle weight_object, nb::handle bias_object,
              nb::handle residual_object, const std::vector<List>& lists,
              nb::handle activation_name, nb::handle constants, nb::handle dtype,
              nb::handle allow_tf32_object, Layout layout, bool keeps, nb::handle stream) {
  const Activation activation = Activation::from(activation_name, constants);
  const bool allow_tf32 = to_bool(allow_tf32_object, "allow_tf32");
  Call call(x_object, "x", stream);
  ArrayTable table(call);
  const Slot x = table.read(x_object, "x");
  const Slot weight = table.read(weight_object, "weight");
  const Slot bias = table.read(bias_object, "bias");
  const Slot residual = table.read(residual_object, "residual");
  if (!weight) refuse_value("weight", weight_object, "an array");
  const WindowOptions window = window_on(*x.array, lists);
  if (weight->rank() != x->rank()) refuse_shape(*weight.array, "of as many dims as x");
  const List dims =
      windows_of(*x.array, weight->dims[0], {weight->dims.begin() + 2, weight->dims.end()}, window);
  if (bias && bias->dims != Shape{dims[1]}) refuse_shape(*bias.array, Shape{dims[1]}.text());
  if (residual && residual->dims.vector() != dims) refuse_shape(*residual.array, "the result's");

  const auto is_real = [](Slot slot) { return slot && graph::is_real(slot->type); };
  const DataType own = result_type(
      *x.array, *weight.array, !activation_name.is_none() || is_real(bias) || is_real(residual));
  const bool channels_last =
      layout.value_or(is_channels_last(*x.array) || is_channels_last(*weight.array));
  const Slot out =
      allocate_image(call, table, "the result", dtype.is_none() ? own : requested_type(dtype), dims,
                     channels_last);
  const Slot kept =
      keeps ? allocate_image(call, table, "a kept sum", own, dims, channels_last) : Slot{};

  PlanKey key = key_with("conv", table, lists);
  activation.add_to(key);
  key.add(allow_tf32);
  call.run("conv", std::move(key), table.arrays(), nb::none(), [&](Graph& graph) {
    SlotTensors tensors(graph, table);
    Tensor sums = graph.conv(tensors.input(x), tensors.input(weight),
                             {.window = window, .allow_tf32 = allow_tf32});
    if (bias) {
      List column(dims.size() - 1, 1);
      column[0] = dims[1];
      sums = graph.pointwise(Pointwise::kAdd, {sums, graph.reshape(tensors.input(bias), column)});
    }
    if (residual) sums = graph.pointwise(Pointwise::kAdd, {sums, tensors.input(residual)});
    const auto rounded = [&](Tensor value, Slot to) {
      return graph.pointwise(Pointwise::kIdentity, {value}, {to->type});
    };
    const DataType arithmetic = own == DataType::kFloat64 ? own : DataType::kFloat32;
    tensors.output(out, rounded(activation.apply(graph, arithmetic, {sums}), out));
    if (kept) tensors.output(kept, rounded(sums, kept));
    return std::move(tensors).finish();
  });
  return table.results();
}

/// `other` is x for the weight's gradient, and else the weight.
nb::object conv_gradient(nb::handle grad_object, nb::handle other_object, const List& dims,
                         const std::vector<List>& lists, bool is_of_weight, nb::handle dtype,
                         bool allow_tf32, bool channels_last) {
  Call call(grad_object, "grad_out", nb::none());
  ArrayTable table(call);
  const Slot grad = table.read(grad_object, "grad_out");
  const Slot other = table.read(other_object, is_of_weight ? "x" : "weight");
  const WindowOptions window = window_on(*grad.array, lists);
  graph::check_image_dims({"the gradient", {}}, dims);
  const Slot out =
      allocate_image(call, table, "the gradient", requested_type(dtype), dims, channels_last);
  const char* const operation = is_of_weight ? "conv_weight_gradient" : "conv_data_gradient";
  PlanKey key = key_with(operation, table, lists);
  key.add(allow_tf32);
  call.run(operation, std::move(key), table.arrays(), nb::none(), [&](Graph& graph) {
    SlotTensors tensors(graph, table);
    const auto pass = is_of_weight ? &Graph::conv_weight_gradient : &Graph::conv_data_gradient;
    tensors.output(out, (graph.*pass)(tensors.input(grad), tensors.input(other), dims,
                                      {window, false, out->type, allow_tf32}));
    return std::move(tensors).finish();
  });
  return table.results()[0];
}

/// With `grad_object`, returns the gradient at x. A fifth list is the window's size.
nb::object pool(nb::handle x_object, nb::handle grad_object, const std::vector<List>& lists,
                int mode, Layout layout, nb::handle stream) {
  Call call(x_object, "x", stream);
  ArrayTable table(call);
  const Slot x = table.read(x_object, "x");
  const Slot grad = table.read(grad_object, "grad_out");
  const WindowOptions window = window_on(*x.array, lists);
  const PoolOptions options = {static_cast<PoolMode>(mode), spread_over(*x.array, lists.at(4)),
                               window};
  const List dims =
      grad ? x->dims.vector() : windows_of(*x.array, x->dims[1], options.size, window);
  const Slot out = allocate_image(call, table, "the result", x->type, dims,
                                  layout.value_or(is_channels_last(*x.array)));
  const char* const operation = grad ? "pool_backward" : "pool";
  PlanKey key = key_with(operation, table, lists);
  key.add(mode);
  call.run(operation, std::move(key), table.arrays(), nb::none(), [&](Graph& graph) {
    SlotTensors tensors(graph, table);
    const Tensor image = tensors.input(x);
    tensors.output(out, grad ? graph.pool_backward(image, tensors.input(grad), options)
                             : graph.pool(image, options));
    return std::move(tensors).finish();
  });
  return table.results()[0];
}

}  // namespace

void bind_conv(nb::module_& module) {
  const auto any = nb::arg().none();
  module.def("conv", &conv, any, any, any, any, any, any, any, any, any, any, any, any);
  module.def("conv_gradient", &conv_gradient);
  module.def("pool", &pool, any, any, any, any, any, any);
}

}  // namespace treadle::python
