// A node of a model, copied out of the runtime.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "ort.h"
#include "treadle/tensor.h"

namespace treadle::onnx {

/// From ONNX's number for it. Unset for a type that neither operator is served in.
std::optional<DataType> type_of(int number);

/// An input or output.
struct Port {
  /// Empty if it is left out.
  std::string name;
  /// ONNX's number; 0 if it is not known.
  int type = 0;
};

struct Node {
  explicit Node(const ort::Node* node);

  /// Lets `index` be past the end.
  [[nodiscard]] Port input(std::size_t index) const;
  [[nodiscard]] Port output(std::size_t index) const;

  template <class Value>
  [[nodiscard]] std::optional<Value> attribute(const std::string& key) const {
    const auto found = attributes.find(key);
    const Value* value = found == attributes.end() ? nullptr : std::get_if<Value>(&found->second);
    return value == nullptr ? std::nullopt : std::optional(*value);
  }

  const ort::Node* handle;
  std::string name;
  /// Empty outside the standard domain.
  std::string op;
  /// The opset in which the operator got the form that it has here.
  int version;
  /// Whether a provider has it already.
  bool is_taken;
  std::vector<Port> inputs, outputs;
  /// What the branches or the body of an If or a Loop read from outside.
  std::vector<Port> captured;
  /// Of the operators that Treadle serves; others' may be large.
  std::map<std::string, std::variant<std::int64_t, float, std::string>> attributes;
};

inline constexpr const char* kAttention = "Attention";
inline constexpr const char* kScatter = "TensorScatter";

std::vector<Node> nodes_of(const ort::Graph* graph);

}  // namespace treadle::onnx
