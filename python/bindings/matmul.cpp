// Matmul with a bias and an activation, and that activation's gradient, as `treadle._core` offers
// them.
#include "matmul.h"

#include <algorithm>
#include <array>
#include <optional>

#include "activation.h"
#include "arguments.h"
#include "array_table.h"
#include "call.h"
#include "graph/arithmetic_types.h"
#include "graph/storage_types.h"
#include "graph/tensors.h"
#include "names.h"
#include "quantized.h"
#include "support/text.h"

namespace treadle::python {
namespace {

using support::refuse;
using Dims = std::vector<std::int64_t>;

Array writable(Call& call, nb::handle given, const char* name, DataType type, const Shape& dims) {
  const ResultSpec spec = {name, type, dims, row_major_strides(dims), Access::kElements};
  Array array = call.result(given, spec);
  return is_misaligned_on_gpu(array) ? call.result(nb::none(), spec) : std::move(array);
}

/// As in NumPy and PyTorch: a vector is a row on the left and a column on the right, and the
/// product lacks that axis.
Shape product_dims(const Array& a, const Array& b) {
  const auto refuse_shapes = [&](const char* rule) {
    refuse("a has shape ", a.dims.text(), " and b has ", b.dims.text(), ", but ", rule);
  };
  if (a.rank() == 0 || b.rank() == 0) refuse_shapes("each must have at least one dim");
  if (a.dims.back() != b.dims[std::max(b.rank() - 2, 0)]) {
    refuse_shapes("the columns of a must be as many as the rows of b");
  }
  std::array<std::int64_t, Shape::kMaxRank> dims = {};
  int rank = 0;
  for (int back = std::max(a.rank(), b.rank()); back > 2; --back) {
    const std::int64_t of_a = back <= a.rank() ? a.dims[a.rank() - back] : 1;
    const std::int64_t of_b = back <= b.rank() ? b.dims[b.rank() - back] : 1;
    if (of_a != of_b && of_a != 1 && of_b != 1) {
      refuse_shapes("their dims before the last two must be equal or 1");
    }
    dims[rank++] = of_a == 1 ? of_b : of_a;
  }
  if (a.rank() > 1) dims[rank++] = a.dims[a.rank() - 2];
  if (b.rank() > 1) dims[rank++] = b.dims.back();
  return {dims.data(), rank};
}

void check_bias(const Array& bias, const Shape& dims) {
  const auto fits = [](std::int64_t own, std::int64_t to) { return own == 1 || own == to; };
  if (bias.rank() > dims.rank() ||
      !std::equal(bias.dims.begin(), bias.dims.end(), dims.end() - bias.rank(), fits)) {
    refuse("bias has shape ", bias.dims.text(), ", but must broadcast to the product's ",
           dims.text());
  }
}

/// The array with a dim of 1 for each matrix axis that it lacks.
TensorSpec with_axes(const Array& array, bool lacks_rows, bool lacks_columns) {
  TensorSpec spec = array.spec();
  for (Dims* values : {&spec.dims, &spec.strides}) {
    if (lacks_columns) values->push_back(1);
    if (lacks_rows && !values->empty()) values->insert(values->end() - 1, 1);
  }
  return spec;
}

Tensor store(Graph& graph, Tensor value, const TensorSpec& spec) {
  const Tensor result = graph.pointwise(Pointwise::kIdentity, {value}, {spec.type});
  graph.output(result, {spec.strides, {}, spec.name});
  return result;
}

DataType arithmetic_type(const Array& array) {
  return array.type == DataType::kFloat64 ? DataType::kFloat64 : DataType::kFloat32;
}

/// Returns a list: the result and, with `keeps`, each argument of the activation.
nb::list matmul(nb::handle a_object, nb::handle b_object, nb::handle bias_object,
                nb::handle activation_name, nb::handle constants, nb::handle interleaved_object,
                nb::handle allow_tf32_object, nb::handle dtype, bool keeps, nb::handle out_object,
                nb::handle stream) {
  const Activation activation = Activation::from(activation_name, constants);
  const bool is_activated = activation.kind != Activation::Kind::kNone;
  const bool interleaved = to_bool(interleaved_object, "interleaved");
  const bool allow_tf32 = to_bool(allow_tf32_object, "allow_tf32");
  Call call(MatrixArgument::first_array(a_object), "a", stream);
  const MatrixArgument left(call, a_object, "a");
  const MatrixArgument right(call, b_object, "b");
  const Array& a = left.matrix();
  const Array& b = right.matrix();
  Shape dims = product_dims(a, b);
  std::optional<Array> bias;
  if (!bias_object.is_none()) {
    check_bias(bias.emplace(matmul_readable(call, call.read(bias_object, "bias"))), dims);
  }
  if (activation.arguments() == 2) {
    if (b.rank() < 2 || dims.back() % 2 != 0) {
      refuse("b has shape ", b.dims.text(), ", but a gated activation needs an even number of ",
             "columns");
    }
    dims.back() /= 2;
  }

  const std::optional<DataType> wide = wide_type(left, right);
  DataType type = product_type(left, right, bias ? &*bias : nullptr, is_activated);
  if (!dtype.is_none()) {
    type = requested_type(dtype);
  } else if (!out_object.is_none()) {
    type = call.read(out_object, "out").type;
  }
  const Array out = writable(call, out_object, "out", type, dims);
  std::array<Array, 2> kept;
  const int kept_count = keeps && is_activated ? activation.arguments() : 0;
  constexpr std::size_t kLeft = 4;
  constexpr std::size_t kRight = kLeft + MatrixArgument::kArrays;
  std::array<const Array*, kRight + MatrixArgument::kArrays> arrays = {&out,
                                                                       bias ? &*bias : nullptr};
  std::ranges::copy(left.arrays(), &arrays[kLeft]);
  std::ranges::copy(right.arrays(), &arrays[kRight]);
  for (int i = 0; i < kept_count; ++i) {
    kept[i] = writable(call, nb::none(), "a kept sum", wide.value_or(DataType::kFloat32), dims);
    arrays[2 + i] = &kept[i];
  }

  PlanKey key("matmul", arrays);
  activation.add_to(key);
  key.add(interleaved, allow_tf32);
  left.add_to(key);
  right.add_to(key);
  call.run("matmul", std::move(key), arrays, nb::none(), [&](Graph& graph) {
    const auto like_result = [&](const Array& array) {
      return with_axes(array, a.rank() == 1, b.rank() == 1);
    };
    std::vector<Tensor> tensors(arrays.size());
    const auto add_operand = [&](const MatrixArgument& operand, std::size_t place) {
      const Array& own = operand.matrix();
      if (own.rank() == 1)
        return tensors[place] = graph.input(with_axes(own, place == kLeft, place == kRight));
      return operand.add_to(graph, std::span(tensors).subspan(place),
                            dequantized_type(wide.value_or(DataType::kBFloat16)));
    };
    const std::array operands = {add_operand(left, kLeft), add_operand(right, kRight)};
    std::vector<Tensor> x = {graph.matmul(operands[0], operands[1], {.allow_tf32 = allow_tf32})};
    if (bias) {
      tensors[1] = graph.input(like_result(*bias));
      x[0] = graph.pointwise(Pointwise::kAdd, {x[0], tensors[1]});
    }
    x = activation.arguments_in(graph, x[0], interleaved);
    const DataType arithmetic = arithmetic_type(wide == a.type ? a : b);
    tensors[0] = store(graph, activation.apply(graph, arithmetic, x), like_result(out));
    for (int i = 0; i < kept_count; ++i) tensors[2 + i] = store(graph, x[i], like_result(kept[i]));
    return tensors;
  });

  nb::list results;
  results.append(call.finish(out, out_object));
  for (int i = 0; i < kept_count; ++i) results.append(call.finish(kept[i], nb::none()));
  return results;
}

/// Returns the gradient at the sums that `matmul` kept. With `weights`, `grad_out` is that at the
/// product of the activation and those, and the activation's own is never stored.
nb::object activation_backward(nb::handle grad_object, nb::handle weights_object,
                               const nb::sequence& kept_objects, nb::handle activation_name,
                               nb::handle constants, bool interleaved) {
  const Activation activation = Activation::from(activation_name, constants);
  const bool is_gated = activation.arguments() == 2;
  Call call(grad_object, "grad_out", nb::none());
  ArrayTable table(call);
  const Slot grad = table.read(grad_object, "grad_out");
  const Slot weights = table.read(weights_object, "weights");
  const Slot first = table.read(kept_objects[0], "a kept sum");
  const Slot second = table.read(is_gated ? nb::object(kept_objects[1]) : nb::none(), "a kept sum");
  if (!weights) check_type_and_dims(*first.array, first->type, grad->dims);
  if (second) check_type_and_dims(*second.array, first->type, first->dims);
  Shape dims = first->dims;
  if (is_gated) dims.back() *= 2;
  const Slot result = table.allocate("the gradient", first->type, dims);

  const char* const operation = "activation_backward";
  PlanKey key(operation, table.arrays());
  activation.add_to(key);
  key.add(interleaved);
  call.run(operation, std::move(key), table.arrays(), nb::none(), [&](Graph& graph) {
    SlotTensors tensors(graph, table);
    Tensor gradient = tensors.input(grad);
    if (weights) gradient = graph.matmul(gradient, graph.transpose(tensors.input(weights), {1, 0}));
    std::vector<Tensor> x = {tensors.input(first)};
    if (second) x.push_back(tensors.input(second));
    tensors.output(result,
                   activation.gradient_of_sums(graph, first->type, x, gradient, interleaved));
    return std::move(tensors).finish();
  });
  return table.results()[0];
}

}  // namespace

std::optional<DataType> wide_type(const MatrixArgument& left, const MatrixArgument& right) {
  const Array& a = left.matrix();
  const Array& b = right.matrix();
  const bool a_is_wide = !left.is_quantized() && graph::is_float(a.type);
  if (right.is_quantized() || !graph::is_float(b.type)) {
    return a_is_wide ? std::optional(a.type) : std::nullopt;
  }
  if (a_is_wide && a.type != b.type) {
    refuse("a has type ", name_of(a.type), " and b has ", name_of(b.type),
           ", but they must be alike unless one has 8 bits");
  }
  return b.type;
}

DataType requested_type(nb::handle dtype) {
  try {
    const DataType type = type_named(std::string(to_optional_text(dtype, "dtype")));
    graph::refuse_storage_type({"dtype", {}}, type);
    return type;
  } catch (const InvalidArgument&) {
    refuse_value("dtype", dtype, "a real type of Treadle's, such as float32 or bfloat16");
  }
}

DataType product_type(const MatrixArgument& left, const MatrixArgument& right, const Array* bias,
                      bool is_activated) {
  const bool is_real = is_activated || left.is_quantized() || right.is_quantized() ||
                       graph::is_real(left.matrix().type) || graph::is_real(right.matrix().type) ||
                       (bias != nullptr && graph::is_real(bias->type));
  return wide_type(left, right).value_or(is_real ? DataType::kFloat32 : DataType::kInt32);
}

void bind_matmul(nb::module_& module) {
  const auto any = nb::arg().none();
  module.def("matmul", &matmul, any, any, any, any, any, any, any, any, any, any, any);
  module.def("activation_backward", &activation_backward, any, any, any, any, any, any);
}

}  // namespace treadle::python
