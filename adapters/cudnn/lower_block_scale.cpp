// block_scale_quantize and block_scale_dequantize.
#include <algorithm>
#include <bit>
#include <numeric>

#include "lowering.h"

namespace treadle::cudnn {
namespace {

using enum DataType;
using support::refuse;
using Axes = std::vector<int>;

bool is_one_of(DataType type, std::initializer_list<DataType> types) {
  return std::ranges::count(types, type) > 0;
}

bool is_wide_float(DataType type) { return is_one_of(type, {kFloat32, kFloat16, kBFloat16}); }

void require_type(const TensorEntry& tensor, DataType type, std::initializer_list<DataType> types) {
  if (is_one_of(type, types)) return;
  std::string names;
  for (const DataType one : types) names.append(names.empty() ? "" : ", ") += name_of(one);
  decline(label_of(tensor), " has type ", name_of(tensor.type), "; here it must be one of ", names);
}

/// The block is positive, and may be far longer than the dim.
std::int64_t block_count(std::int64_t dim, std::int64_t block) {
  return dim / block + (dim % block > 0 ? 1 : 0);
}

/// A virtual tensor has no memory to reorder.
bool is_swizzled(const TensorEntry& scales) {
  return scales.reordering == fe::TensorReordering_t::F8_128x4 && !scales.is_virtual;
}

ScaleLayout layout_of(const TensorEntry& scales) {
  return is_swizzled(scales) ? ScaleLayout::kSwizzled : ScaleLayout::kStrided;
}

/// Treadle's blocks lie in the last two dims. This order of the axes puts `axis` and its partner
/// there, passing over the trailing ones that cuDNN's norms have.
Axes matrix_order(const Dims& dims, int axis) {
  const int rank = static_cast<int>(dims.size());
  int last = rank - 1;
  while (rank > 3 && last > std::max(axis, 1) && dims[last] == 1) --last;
  const int first = axis < last ? axis : last - 1;
  Axes order;
  for (int other = 0; other < rank; ++other) {
    if (other != first && other != last) order.push_back(other);
  }
  order.insert(order.end(), {first, last});
  return order;
}

Dims permuted(const Dims& values, const Axes& order) {
  Dims result;
  for (const int axis : order) result.push_back(values[axis]);
  return result;
}

Tensor permuted(Graph& graph, Tensor tensor, const Axes& order) {
  return std::ranges::is_sorted(order) ? tensor : graph.transpose(tensor, order);
}

Axes inverse_of(const Axes& order) {
  Axes inverse(order.size());
  for (std::size_t place = 0; place < order.size(); ++place)
    inverse[order[place]] = static_cast<int>(place);
  return inverse;
}

/// Where F8_128x4 scales lie, for values of dims (..., M, K). That follows from the values alone,
/// since callers declare the scales with or without their padding. Only a padded declaration has
/// strides between the matrices that can be followed.
TensorSpec tiles_for(TensorSpec declared, const Dims& values, ScaleBlock block) {
  const bool is_tall =
      block.rows == block.columns ? declared.strides.back() != 1 : block.rows > block.columns;
  const auto padded = [](std::int64_t dim, std::int64_t side, std::int64_t multiple) {
    return block_count(block_count(dim, side), multiple) * multiple;
  };
  const std::int64_t rows = padded(values.end()[-2], block.rows, is_tall ? 4 : 128);
  const std::int64_t columns = padded(values.back(), block.columns, is_tall ? 128 : 4);
  Dims& dims = declared.dims;
  const bool is_padded = dims.end()[-2] >= rows && dims.back() >= columns;
  dims.end()[-2] = rows;
  dims.back() = columns;
  if (!is_padded) declared.strides = row_major(dims);
  declared.strides.end()[-2] = is_tall ? 1 : columns;
  declared.strides.back() = is_tall ? rows : 1;
  return declared;
}

void require_matrices(const TensorEntry& tensor) {
  if (tensor.dims.size() < 2) {
    decline(label_of(tensor), " has dims ", tensor.dims, "; block scaling needs at least two");
  }
}

/// The block's extent along every axis. Sizes are aligned with the last dims, but a lone one goes
/// to the axis that has fewer scales than values.
Dims block_extents(const Dims& sizes, const TensorEntry& values, const TensorEntry& scales) {
  const std::size_t rank = values.dims.size();
  if (sizes.empty()) missing("block_size is not set");
  if (sizes.size() > rank || std::ranges::min(sizes) < 1) {
    refuse("block_size is ", sizes, "; it needs at most ", rank, " sizes, all positive");
  }
  Dims extents(rank, 1);
  std::ranges::copy_backward(sizes, extents.end());
  if (sizes.size() > 1) return extents;
  std::size_t axis = rank - 1;
  if (is_swizzled(scales)) {
    if (values.strides[axis] != 1 && values.strides[axis - 1] == 1) --axis;
  } else {
    while (axis > 0 && scales.dims[axis] == values.dims[axis]) --axis;
    if (scales.dims == values.dims) axis = rank - 1;
  }
  std::swap(extents[axis], extents.back());
  return extents;
}

void lower_dequantize(Lowering& lowering) {
  const Index x = lowering.input("0");
  const Index scale = lowering.input("1");
  const Index y = lowering.output("Y");
  const Tensor values = lowering.read_stored(x);
  const TensorEntry& x_entry = lowering.entry(x);
  const TensorEntry& scale_entry = lowering.entry(scale);
  require_matrices(x_entry);
  require_type(
      x_entry, lowering.stored_type(x),
      {kFloat8E4M3, kFloat8E5M2, kFloat4E2M1, kInt4, kInt8, kUInt8, kFloat16, kBFloat16, kFloat32});
  require_type(scale_entry, lowering.stored_type(scale),
               {kFloat32, kFloat16, kBFloat16, kFloat8E8M0, kFloat8E4M3});
  if (scale_entry.dims.size() != x_entry.dims.size() ||
      scale_entry.strides.size() != x_entry.dims.size()) {
    refuse(label_of(scale_entry), " has dims ", scale_entry.dims, " and strides ",
           scale_entry.strides, "; each must be as many as the dims ", x_entry.dims,
           " of the values");
  }

  const Dims sizes = lowering.list("block_size").value_or(Dims());
  const Dims extents = block_extents(sizes, x_entry, scale_entry);
  const auto is_blocked = [](std::int64_t extent) { return extent > 1; };
  const auto first = std::ranges::find_if(extents, is_blocked);
  const int axis = static_cast<int>(std::min(first - extents.begin(), std::ssize(extents) - 1));
  const Axes order = matrix_order(x_entry.dims, axis);
  const Dims block = permuted(extents, order);
  if (std::any_of(block.begin(), block.end() - 2, is_blocked)) {
    decline("block_size is ", sizes, "; a block may span only the rows and columns of one matrix");
  }

  const DataType declared = lowering.declared_type(y);
  const DequantizeOptions options = {.block = {block.end()[-2], block.back()},
                                     .scale_layout = layout_of(scale_entry),
                                     .type = is_wide_float(declared) ? declared : kFloat32};
  Graph& graph = lowering.graph();
  const TensorSpec as_declared = {lowering.stored_type(scale), permuted(scale_entry.dims, order),
                                  permuted(scale_entry.strides, order)};
  const Tensor scales =
      is_swizzled(scale_entry)
          ? lowering.read_as(scale,
                             tiles_for(as_declared, permuted(x_entry.dims, order), options.block))
          : permuted(graph, lowering.read_stored(scale), order);
  const Tensor result = graph.dequantize(permuted(graph, values, order), scales, options);
  lowering.define(y, {permuted(graph, result, inverse_of(order)), options.type, x_entry.dims,
                      strides_like(x_entry.dims, x_entry.strides)});
}

/// `tensor` has its axes in `order`, and `strides` are in that order too.
void define_quantized(Lowering& lowering, Index index, Tensor tensor, const Axes& order,
                      Dims strides) {
  if (!lowering.entry(index).is_virtual) lowering.store_as(index, tensor, std::move(strides));
  if (!lowering.is_read(index)) return;
  if (is_swizzled(lowering.entry(index))) {
    decline(label_of(lowering.entry(index)), " is reordered and is read again; leave it virtual");
  }
  lowering.hold(index, permuted(lowering.graph(), tensor, inverse_of(order)));
}

void lower_quantize(Lowering& lowering) {
  const Index x = lowering.input("0");
  Tensor input = lowering.read(x);
  if (!is_wide_float(lowering.held_type(x))) input = lowering.cast(input, kFloat32);
  const TensorEntry& x_entry = lowering.entry(x);
  require_matrices(x_entry);
  const auto size = lowering.integer("block_size");
  if (!size) missing("block_size is not set");
  const std::int64_t rank = std::ssize(x_entry.dims);
  const std::int64_t given_axis = lowering.integer("axis").value_or(-1);
  if (*size < 1 || given_axis < -rank || given_axis >= rank) {
    refuse("block_size is ", *size, " and axis is ", given_axis, ", for dims ", x_entry.dims);
  }
  const int axis = static_cast<int>((given_axis + rank) % rank);
  if (*size < x_entry.dims[axis] &&
      (*size < 16 || *size > 128 || !std::has_single_bit(static_cast<std::uint64_t>(*size)))) {
    decline("block_size is ", *size, "; it must be 16, 32, 64, 128 or the whole axis");
  }
  const auto y = lowering.optional_output("Y");
  const auto scale = lowering.optional_output("scale");
  if (!y || !scale) decline("only one of its results is used; store or read both");

  const bool transposes = lowering.flag("transpose");
  const auto default_strides = [&](const Dims& dims) {
    return transposes ? strides_with_innermost(dims, x_entry.strides, axis)
                      : strides_like(dims, x_entry.strides);
  };
  const TensorEntry& y_entry = lowering.complete(*y, x_entry.dims, default_strides(x_entry.dims));
  Dims scale_dims = x_entry.dims;
  scale_dims[axis] = block_count(scale_dims[axis], *size);
  if (const TensorEntry& given = lowering.entry(*scale);
      given.reordering == fe::TensorReordering_t::F8_128x4 && std::ssize(given.dims) == rank &&
      !given.is_virtual) {
    scale_dims = given.dims;
  }
  const TensorEntry& scale_entry =
      lowering.complete(*scale, scale_dims, default_strides(scale_dims));

  const Axes order = matrix_order(x_entry.dims, axis);
  const QuantizeOptions options = {
      .type = lowering.stored_type(*y),
      .scale_type = lowering.stored_type(*scale),
      .block = order.back() == axis ? ScaleBlock{1, *size} : ScaleBlock{*size, 1},
      .scale_layout = layout_of(scale_entry)};
  require_type(y_entry, options.type, {kFloat8E4M3, kFloat8E5M2, kFloat4E2M1});
  require_type(scale_entry, options.scale_type, {kFloat32, kFloat8E8M0, kFloat8E4M3});
  require_plain(y_entry);
  TensorSpec scales = {options.scale_type, permuted(scale_dims, order),
                       permuted(scale_entry.strides, order)};
  if (is_swizzled(scale_entry)) {
    scales = tiles_for(scales, permuted(x_entry.dims, order), options.block);
  } else if (!scale_entry.is_virtual) {
    require_plain(scale_entry);
  }

  Graph& graph = lowering.graph();
  const QuantizeResult result = graph.quantize(permuted(graph, input, order), options);
  define_quantized(lowering, *y, result.values, order, permuted(y_entry.strides, order));
  define_quantized(lowering, *scale, result.scales, order, scales.strides);
}

}  // namespace

Rule block_scale_rule(std::string_view operation) {
  if (operation == "block_scale_quantize") return lower_quantize;
  return operation == "block_scale_dequantize" ? lower_dequantize : nullptr;
}

}  // namespace treadle::cudnn
