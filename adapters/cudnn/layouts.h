// cuDNN's default strides, and the layouts that Treadle's tensors cannot describe.
#pragma once

#include <vector>

#include "description.h"
#include "treadle/graph.h"

namespace treadle::cudnn {

/// Throws InvalidArgument for a negative dim, or for more elements than any memory holds.
std::int64_t element_count(const Dims& dims);

Dims row_major(const Dims& dims);
Dims channels_last(const Dims& dims);
/// Compact, with the axes in the order that `model` has them, which has as many.
Dims strides_like(const Dims& dims, const Dims& model);
/// The same, but that order is rotated until `axis` is the innermost.
Dims strides_with_innermost(const Dims& dims, const Dims& model, int axis);

/// The tensor's own, gaps and all, unless it repeats elements.
Dims strides_of_copy(const TensorProperties& tensor);

/// Reads the memory of a compact tensor as that of another.
Tensor reinterpret(Graph& graph, Tensor tensor, const TensorProperties& from,
                   const TensorProperties& to);

/// A copy of the tensor, repeated to fill `dims`.
Tensor broadcast(Graph& graph, Tensor tensor, const Dims& dims, DataType type);

/// 0, 1, ... `count` - 1, as int32.
Tensor counter(Graph& graph, std::int64_t count);

/// A bit mask has its elements in the order of its strides, the first of a byte in the lowest bit.
std::int64_t packed_bytes(const TensorProperties& tensor);
Tensor unpack_bits(Graph& graph, Tensor bytes, const TensorProperties& tensor);
Tensor pack_bits(Graph& graph, Tensor flags, const TensorProperties& tensor);

}  // namespace treadle::cudnn
