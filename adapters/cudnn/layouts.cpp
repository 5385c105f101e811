#include "layouts.h"

#include <algorithm>
#include <numeric>

namespace treadle::cudnn {
namespace {

using Axes = std::vector<int>;

constexpr std::int64_t kMostElements = std::int64_t{1} << 48;
constexpr std::int64_t kByteBits = 8;

Axes axes_of(const Dims& dims) {
  Axes axes(dims.size());
  std::iota(axes.begin(), axes.end(), 0);
  return axes;
}

/// From the outermost axis to the innermost.
Axes memory_order(const Dims& strides) {
  Axes order = axes_of(strides);
  std::ranges::sort(order, [&](int a, int b) {
    return strides[a] != strides[b] ? strides[a] > strides[b] : a < b;
  });
  return order;
}

Dims strides_in_order(const Dims& dims, const Axes& order) {
  element_count(dims);
  Dims strides(dims.size());
  std::int64_t stride = 1;
  for (std::size_t place = order.size(); place-- > 0;) {
    strides[order[place]] = stride;
    stride *= std::max<std::int64_t>(dims[order[place]], 1);
  }
  return strides;
}

Axes compact_order(const TensorProperties& tensor) {
  if (tensor.strides.size() == tensor.dims.size()) {
    Axes order = memory_order(tensor.strides);
    const Dims compact = strides_in_order(tensor.dims, order);
    const auto agrees = [&](int axis) {
      return tensor.dims[axis] == 1 || tensor.strides[axis] == compact[axis];
    };
    if (std::ranges::all_of(order, agrees)) return order;
  }
  decline(label_of(tensor), " has dims ", tensor.dims, " and strides ", tensor.strides,
          "; as a view of memory or as BOOLEAN bits, it may have no gap or overlap");
}

/// `tensor` holds the elements of `to` in the order of its memory.
Tensor from_memory_order(Graph& graph, Tensor tensor, const TensorProperties& to) {
  const Axes order = compact_order(to);
  Dims dims;
  Axes inverse(order.size());
  for (const int axis : order) {
    inverse[axis] = static_cast<int>(dims.size());
    dims.push_back(to.dims[axis]);
  }
  return graph.transpose(graph.reshape(tensor, dims), inverse);
}

/// Only its dims are used, so it is never bound.
Tensor shape_only(Graph& graph, const Dims& dims) {
  return graph.input({DataType::kInt32, dims, Dims(dims.size(), 0)});
}

/// 1, 2, 4, ... 128, computed without rounding.
Tensor bit_values(Graph& graph) {
  const Tensor place = counter(graph, kByteBits);
  Tensor values = graph.constant(1);
  for (int bit = 1; bit < kByteBits; ++bit) {
    const Tensor is_bit = graph.pointwise(Pointwise::kEqual, {place, graph.constant(bit)});
    values = graph.pointwise(Pointwise::kSelect, {graph.constant(1 << bit), values, is_bit});
  }
  return values;
}

}  // namespace

std::int64_t element_count(const Dims& dims) {
  std::int64_t count = 1;
  for (const std::int64_t dim : dims) {
    if (dim < 0 || dim > kMostElements / count) {
      support::refuse("a tensor has dims ", dims, "; none may be negative, and the most is 2^48 ",
                      "elements");
    }
    count *= std::max<std::int64_t>(dim, 1);
  }
  return std::ranges::count(dims, 0) > 0 ? 0 : count;
}

Dims row_major(const Dims& dims) { return strides_in_order(dims, axes_of(dims)); }

Dims channels_last(const Dims& dims) {
  Axes order = axes_of(dims);
  if (order.size() > 2) std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  return strides_in_order(dims, order);
}

Dims strides_like(const Dims& dims, const Dims& model) {
  return strides_in_order(dims, model.size() == dims.size() ? memory_order(model) : axes_of(dims));
}

Dims strides_with_innermost(const Dims& dims, const Dims& model, int axis) {
  Axes order = memory_order(model);
  std::rotate(order.begin(), std::ranges::find(order, axis) + 1, order.end());
  return strides_in_order(dims, order);
}

Dims strides_of_copy(const TensorProperties& tensor) {
  return std::ranges::count(tensor.strides, 0) == 0 ? tensor.strides : row_major(tensor.dims);
}

Tensor reinterpret(Graph& graph, Tensor tensor, const TensorProperties& from,
                   const TensorProperties& to) {
  return from_memory_order(graph, graph.transpose(tensor, compact_order(from)), to);
}

Tensor broadcast(Graph& graph, Tensor tensor, const Dims& dims, DataType type) {
  const Tensor anything = graph.index(shape_only(graph, dims), 0);
  return graph.pointwise(Pointwise::kSelect, {tensor, tensor, anything}, {.type = type});
}

Tensor counter(Graph& graph, std::int64_t count) {
  return graph.index(shape_only(graph, {count}), 0);
}

std::int64_t packed_bytes(const TensorProperties& tensor) {
  const std::int64_t count = element_count(tensor.dims);
  if (count % kByteBits != 0) {
    decline(label_of(tensor), " has ", count, " BOOLEAN elements, which are bits; make it a ",
            "multiple of 8, or use BYTE_BOOLEAN");
  }
  return count / kByteBits;
}

Tensor unpack_bits(Graph& graph, Tensor bytes, const TensorProperties& tensor) {
  const Tensor values = bit_values(graph);
  const Tensor next = graph.pointwise(Pointwise::kAdd, {values, values});
  const Tensor column = graph.reshape(bytes, {packed_bytes(tensor), 1});
  const Tensor low_bits = graph.pointwise(Pointwise::kMod, {column, next});
  return from_memory_order(graph, graph.pointwise(Pointwise::kGreaterEqual, {low_bits, values}),
                           tensor);
}

Tensor pack_bits(Graph& graph, Tensor flags, const TensorProperties& tensor) {
  const Tensor rows = graph.reshape(graph.transpose(flags, compact_order(tensor)),
                                    {packed_bytes(tensor), kByteBits});
  const Tensor bits = graph.pointwise(Pointwise::kMul, {rows, bit_values(graph)});
  return graph.reduce(Reduction::kSum, bits, {1}, DataType::kUInt8);
}

}  // namespace treadle::cudnn
