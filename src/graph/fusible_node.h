// The operations that have no engine of their own: the planner fuses them into regions.
#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "graph/tensors.h"
#include "graph/views.h"
#include "treadle/pointwise.h"

namespace treadle::graph {

struct PointwiseCall {
  Pointwise operation;
  PointwiseOptions options;
};
struct Index {
  int axis;
  DataType type;
};
struct Reduce {
  Reduction mode;
  std::vector<int> axes;
  std::optional<DataType> type;
};
struct Concatenate {
  int axis;
};

struct FusibleNode {
  using Kind = std::variant<PointwiseCall, Index, Reduce, View, Concatenate>;

  Kind kind;
  std::vector<Tensor> arguments;
  Tensor result;
};

/// Adds the result of a new node to `tensors`. Checks the handles and nothing else.
FusibleNode add_fusible(TensorTable& tensors, FusibleNode::Kind kind,
                        std::vector<Tensor> arguments);

Tensor add_constant(TensorTable& tensors, double value, DataType type);
Tensor add_host_scalar(TensorTable& tensors, DataType type, std::string name);

inline std::vector<Tensor> results_of(const FusibleNode& node) { return {node.result}; }
const char* name_of(const FusibleNode& node);

/// Checks the node and completes the descriptions of its arguments and its result.
void describe(const FusibleNode& node, TensorTable& tensors);

/// Completes and checks a dense result's description. Its strides default to `strides_like`.
void describe_like(TensorTable& tensors, Tensor result, std::string_view role, DataType type,
                   const Dims& dims, const TensorSpec& model);

/// Strides without gaps, in the order of the model's. Axes that the model broadcasts keep their
/// places.
Dims strides_like(const Label& label, const Dims& dims, const TensorSpec& model);

}  // namespace treadle::graph
