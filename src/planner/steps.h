// A graph as the steps that run it, each of which gets one engine.
#pragma once

#include <string_view>
#include <vector>

#include "codegen/region.h"
#include "codegen/row_chain.h"
#include "graph/state.h"

namespace treadle::planner {

struct Step {
  graph::Operations::ProblemOr<codegen::Region, codegen::RowChain> problem;
  /// The nodes whose work it does, in order. A long list is cut short.
  std::vector<int> nodes;
  /// The ids of the tensors that it writes.
  std::vector<int> written;

  [[nodiscard]] bool is_region() const { return std::holds_alternative<codegen::Region>(problem); }
  [[nodiscard]] std::string_view name() const {
    return std::visit([](const auto& any) { return any.kName; }, problem);
  }
  [[nodiscard]] std::vector<graph::OperandUse> operands() const {
    return std::visit([](const auto& any) { return operands_of(any); }, problem);
  }
};

struct Schedule {
  /// In an order in which they can run. Operations other than regions keep the graph's order.
  std::vector<Step> steps;
  /// Intermediates that only the plan knows. Their ids follow those of the graph's tensors.
  std::vector<TensorSpec> temporaries;
};

/// The tensor whose memory holds this one: itself, unless it is a view of another.
inline int owner_of(const graph::TensorTable& tensors, int id) {
  return id < tensors.size() && tensors[id].alias ? tensors[id].alias->base : id;
}

/// Fuses the pointwise work of a validated graph into regions.
Schedule split(const Graph::State& graph);

}  // namespace treadle::planner
