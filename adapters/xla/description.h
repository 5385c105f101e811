// A request as a graph.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "treadle/graph.h"
#include "xla/request.h"

namespace treadle::xla {

/// One of XLA's buffers, which are all row-major.
struct Operand {
  TensorSpec spec;
  /// Unset for an input of which only the type and dims matter.
  std::optional<Tensor> tensor = {};
};

/// The order of an array's dims. Attention's tensors have heads before rows in a graph.
enum class Order { kSame, kRowsBeforeHeads };

class Description {
 public:
  /// Builds and validates the graph, which needs no GPU.
  explicit Description(std::string_view text);

  Request request;
  Graph graph;
  std::string engine;
  std::vector<Operand> inputs, results;

  /// Null if the request has no such input.
  [[nodiscard]] const TensorSpec* find(const std::string& name);
  std::optional<Tensor> optional_input(const std::string& name, Order order = Order::kSame);
  Tensor input(const std::string& name, Order order = Order::kSame);
  [[nodiscard]] bool wants(const std::string& result) const;
  /// Makes the tensor an output if the request wants it.
  void offer(const std::string& name, std::optional<Tensor> tensor, Order order = Order::kSame);

 private:
  std::set<std::string> known_inputs_;
};

/// Adds the request's operation to the graph.
void add_operation(Description& call);

}  // namespace treadle::xla
