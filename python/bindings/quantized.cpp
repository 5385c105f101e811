#include "quantized.h"

#include <algorithm>
#include <utility>

#include "arguments.h"
#include "names.h"
#include "support/text.h"

namespace treadle::python {
namespace {

using std::int64_t;
using support::refuse;

bool is_quantized(nb::handle object) {
  // Guarded by the GIL: a static's own lock could deadlock with it.
  static nb::handle type;
  if (!type.is_valid()) {
    type = nb::object(nb::module_::import_("treadle._quantized").attr("Quantized")).release();
  }
  return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(type.ptr())) != 0;
}

ScaleBlock block_of(nb::handle sides) {
  return {to_optional_integer(sides[0], "block").value_or(kWholeAxis),
          to_optional_integer(sides[1], "block").value_or(kWholeAxis)};
}

DataType type_of(nb::handle name, const char* argument) {
  try {
    return type_named(std::string(to_optional_text(name, argument)));
  } catch (const InvalidArgument&) {
    refuse_value(argument, name, "a type of Treadle's, such as bfloat16 or float8_e4m3fn");
  }
}

/// Gives an array of bytes the type that they stand for.
void reinterpret(Array& array, nb::handle name, const char* argument) {
  if (name.is_none()) return;
  const DataType type = type_of(name, argument);
  const bool is_bytes = array.type == DataType::kUInt8 || array.type == DataType::kInt8;
  if (type != array.type && (!is_bytes || size_of(type) > 1)) {
    refuse(argument, " is ", name_of(type), ", but ", array.name, " has type ", name_of(array.type),
           "; only bytes can stand for another type, of at most 8 bits");
  }
  array.type = type;
}

/// From dims and strides that count bytes.
void count_elements(Array& array) {
  if (bits_in(array.type) != 4) return;
  array.dims.back() *= 2;
  for (int axis = 0; axis + 1 < array.rank(); ++axis) array.strides[axis] *= 2;
}

void transpose(Array& array) {
  const int rank = array.rank();
  if (rank == 1) {
    array.dims = {array.dims[0], 1};
    array.strides = {array.strides[0], 1};
  } else if (rank > 1) {
    std::swap(array.dims[rank - 1], array.dims[rank - 2]);
    std::swap(array.strides[rank - 1], array.strides[rank - 2]);
  }
}

void require_matrices(const Array& array) {
  if (array.rank() >= 2) return;
  refuse(array.name, " has shape ", array.dims.text(), ", but must have rows and columns");
}

ScaleLayout layout_of(bool is_swizzled) {
  return is_swizzled ? ScaleLayout::kSwizzled : ScaleLayout::kStrided;
}

/// Swizzled scales of tall blocks are held as those of the transpose.
bool holds_transpose(ScaleBlock block, bool is_swizzled) {
  return is_swizzled && block.rows > block.columns;
}

Shape scale_dims(Shape dims, ScaleBlock block, bool is_swizzled) {
  int64_t& rows = dims[dims.rank() - 2];
  int64_t& columns = dims.back();
  const auto count = [](int64_t dim, int64_t side) { return dim == 0 ? 0 : (dim - 1) / side + 1; };
  rows = count(rows, block.rows);
  columns = count(columns, block.columns);
  if (holds_transpose(block, is_swizzled)) std::swap(rows, columns);
  if (is_swizzled) {
    rows = count(rows, 128) * 128;
    columns = count(columns, 4) * 4;
  }
  return dims;
}

Array allocated(Call& call, const char* name, DataType type, const Shape& dims) {
  const DataType held = size_of(type) == 1 ? DataType::kUInt8 : type;
  Array array =
      call.result(nb::none(), {name, held, dims, row_major_strides(dims), Access::kElements});
  array.type = type;
  return array;
}

/// Returns the values, the scales and a global scale that it computed. Types of up to 8 bits come
/// as bytes, which every library has. The block's sides are positive.
nb::tuple quantize(nb::handle x_object, nb::handle global_object, nb::handle type,
                   nb::handle scale_type, nb::handle block, bool is_swizzled, nb::handle rule,
                   double amax_floor, nb::handle hadamard_signs, nb::handle stream) {
  QuantizeOptions options = {
      .type = type_of(type, "dtype"),
      .scale_type = type_of(scale_type, "the type of the scales"),
      .block = block_of(block),
      .scale_layout = layout_of(is_swizzled),
      .rule = static_cast<ScaleRule>(to_choice(rule, "rule", {"nearest", "power_of_two", "ocp"})),
      .amax_floor = static_cast<float>(amax_floor),
      .hadamard_signs = to_optional_integer(hadamard_signs, "hadamard_signs")};
  options.computes_global_scale =
      options.scale_type == DataType::kFloat8E4M3 && global_object.is_none();
  Call call(x_object, "x", stream);
  Array& x = call.first();
  call.make_readable(x, Access::kElements);
  require_matrices(x);
  Shape dims = x.dims;
  if (bits_in(options.type) == 4) {
    if (dims.back() % 2 != 0) {
      refuse("x has shape ", dims.text(), ", but 4-bit values need an even number of columns");
    }
    dims.back() /= 2;
  }
  Array values = allocated(call, "values", options.type, dims);
  count_elements(values);
  Array scales =
      allocated(call, "scales", options.scale_type, scale_dims(x.dims, options.block, is_swizzled));
  if (holds_transpose(options.block, is_swizzled)) transpose(scales);
  std::optional<Array> global;
  if (options.computes_global_scale)
    global = allocated(call, "global_scale", DataType::kFloat32, {});
  if (!global_object.is_none()) global = call.read_elements(global_object, "global_scale");

  const std::array<const Array*, 4> arrays = {&x, &values, &scales, global ? &*global : nullptr};
  PlanKey key("quantize", arrays);
  key.add(options.block.rows, options.block.columns, is_swizzled, options.rule, amax_floor,
          options.computes_global_scale, options.hadamard_signs);
  call.run("quantize", std::move(key), arrays, nb::none(), [&](Graph& graph) {
    const Tensor input = graph.input(x.spec());
    if (global && !options.computes_global_scale)
      options.global_scale = graph.input(global->spec());
    const QuantizeResult result = graph.quantize(input, options);
    graph.output(result.values, {values.strides.vector()});
    graph.output(result.scales, {scales.strides.vector()});
    if (result.global_scale) graph.output(*result.global_scale);
    return std::vector{input, result.values, result.scales,
                       result.global_scale.value_or(options.global_scale.value_or(Tensor{}))};
  });
  return nb::make_tuple(
      call.finish(values, nb::none()), call.finish(scales, nb::none()),
      options.computes_global_scale ? call.finish(*global, nb::none()) : nb::none());
}

nb::object dequantize(nb::handle object, nb::handle dtype, nb::handle stream) {
  const DataType type = type_of(dtype, "dtype");
  Call call(MatrixArgument::first_array(object), "values", stream);
  const MatrixArgument x(call, object, "x");
  const Array result = allocated(call, "the result", type, x.matrix().dims);
  const auto [values, scales, global_scale] = x.arrays();
  const std::array arrays = {values, scales, global_scale, &result};
  PlanKey key("dequantize", arrays);
  x.add_to(key);
  call.run("dequantize", std::move(key), arrays, nb::none(), [&](Graph& graph) {
    std::vector<Tensor> tensors(arrays.size());
    tensors.back() = x.add_to(graph, tensors, type);
    graph.output(tensors.back(), {result.strides.vector()});
    return tensors;
  });
  return call.finish(result, nb::none());
}

}  // namespace

bool is_misaligned_on_gpu(const Array& array) {
  constexpr std::uintptr_t kAlignment = 16;
  return array.device.kind == Device::Kind::kCuda &&
         reinterpret_cast<std::uintptr_t>(array.data) % kAlignment != 0;
}

Array matmul_readable(Call& call, Array array) {
  call.make_readable(array, Access::kElements);
  if (is_misaligned_on_gpu(array)) call.copy(array, "is not aligned to 16 bytes");
  return array;
}

nb::object MatrixArgument::first_array(nb::handle object) {
  return python::is_quantized(object) ? nb::object(object.attr("values")) : nb::borrow(object);
}

MatrixArgument::MatrixArgument(Call& call, nb::handle object, const char* name) {
  const nb::object first = first_array(object);
  values_ =
      matmul_readable(call, first.is(call.first().object) ? call.first() : call.read(first, name));
  values_.name = name;
  if (first.is(object)) return;

  block_ = block_of(nb::object(object.attr("block")));
  is_swizzled_ = to_bool(object.attr("swizzled"), "swizzled");
  require_matrices(values_);
  const nb::object dtype = object.attr("dtype");
  reinterpret(values_, dtype, "dtype");
  if (bits_in(values_.type) == 4 && values_.strides.back() != 1) {
    call.copy(values_, "has a last stride that is not 1");
    reinterpret(values_, dtype, "dtype");
  }
  count_elements(values_);

  Array& scales =
      scales_.emplace(matmul_readable(call, call.read(object.attr("scales"), "scales")));
  if (is_swizzled_) {
    require_matrices(scales);
    if (scales.strides.back() != 1 || scales.strides[scales.rank() - 2] != scales.dims.back()) {
      call.copy(scales, "is swizzled, and not contiguous");
    }
  }
  reinterpret(scales, object.attr("scale_dtype"), "scale_dtype");
  if (holds_transpose(block_, is_swizzled_)) transpose(scales);
  if (const nb::object global = object.attr("global_scale"); !global.is_none()) {
    global_scale_ = call.read_elements(global, "global_scale");
  }
  if (to_bool(object.attr("transposed"), "transposed")) {
    transpose(values_);
    transpose(scales);
    std::swap(block_.rows, block_.columns);
  }
}

std::array<const Array*, MatrixArgument::kArrays> MatrixArgument::arrays() const {
  return {&values_, scales_ ? &*scales_ : nullptr, global_scale_ ? &*global_scale_ : nullptr};
}

Tensor MatrixArgument::add_to(Graph& graph, std::span<Tensor> tensors, DataType type) const {
  for (auto tensor = tensors.begin(); const Array* array : arrays()) {
    if (array != nullptr) {
      TensorSpec spec = array->spec();
      // A call may have several arguments with scales.
      if (array != &values_) spec.name = support::concat(values_.name, ".", spec.name);
      *tensor = graph.input(spec);
    }
    ++tensor;
  }
  return matrix_in(graph, tensors, type);
}

Tensor MatrixArgument::matrix_in(Graph& graph, std::span<const Tensor> tensors,
                                 DataType type) const {
  if (!scales_) return tensors[0];
  return graph.dequantize(tensors[0], tensors[1],
                          {block_, layout_of(is_swizzled_),
                           global_scale_ ? std::optional(tensors[2]) : std::nullopt, type});
}

DataType dequantized_type(DataType other) {
  if (size_of(other) > 2) return DataType::kFloat32;
  return other == DataType::kFloat16 ? other : DataType::kBFloat16;
}

void bind_quantized(nb::module_& module) {
  const auto any = nb::arg().none();
  module.def("quantize", &quantize, any, any, any, any, any, any, any, any, any, any);
  module.def("dequantize", &dequantize, any, any, any);
}

}  // namespace treadle::python
