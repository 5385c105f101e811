#include "treadle/graph.h"

#include "graph/state.h"
#include "support/text.h"

namespace treadle {

using graph::Storage;
using support::refuse;

Graph::Graph() : state_(std::make_unique<State>()) {}
Graph::Graph(Graph&& other) noexcept = default;
Graph& Graph::operator=(Graph&& other) noexcept = default;
Graph::~Graph() = default;

Graph::State& Graph::state() const {
  if (!state_) refuse("this Graph was moved from; use the one it was moved to");
  return *state_;
}

Tensor Graph::input(TensorSpec spec) {
  graph::TensorTable& tensors = state().tensors;
  if (spec.ragged) tensors.check_handle(spec.ragged->offsets, "ragged.offsets");
  return tensors.add({.spec = std::move(spec)});
}

AttentionResult Graph::attention(Tensor q, Tensor k, Tensor v, const AttentionOptions& options) {
  return state().add(graph::add_attention(state().tensors, q, k, v, options));
}

AttentionGradients Graph::attention_backward(const AttentionBackwardInputs& inputs,
                                             const AttentionOptions& options) {
  return state().add(graph::add_attention_backward(state().tensors, inputs, options));
}

AppendResult Graph::append_kv(const AppendInputs& inputs, const AppendOptions& options) {
  return state().add(graph::add_append(state().tensors, inputs, options));
}

AttentionResult Graph::merge_attention(const std::vector<AttentionResult>& parts) {
  return state().add(graph::add_merge(state().tensors, parts));
}

void Graph::output(Tensor result, OutputLayout layout) {
  graph::TensorTable& tensors = state().tensors;
  tensors.check_handle(result, "result");
  if (layout.ragged) tensors.check_handle(layout.ragged->offsets, "ragged.offsets");
  graph::TensorRecord& record = tensors[result.id];
  if (record.storage == Storage::kInput) {
    refuse(graph::Label{"result", record.spec.name},
           " is an input; only the result of an operation can be an output");
  }
  if (record.storage == Storage::kOutput) {
    refuse(graph::Label{"result", record.layout.name}, " is an output already; mark it once");
  }
  record.storage = Storage::kOutput;
  record.layout = std::move(layout);
}

void Graph::validate() {
  auto& [tensors, nodes, problems] = state();
  problems.clear();
  const auto problem_of = [this](const auto& node) -> graph::Operations::Problem {
    return graph::validate(node, state().tensors);
  };
  for (const auto& node : nodes) {
    try {
      problems.push_back(std::visit(problem_of, node));
    } catch (const InvalidArgument& error) {
      if (nodes.size() == 1) throw;
      refuse("operation ", problems.size(), ": ", error.what());
    }
  }
  // An input that is read was checked above, where the message could name its part.
  for (int id = 0; id < tensors.size(); ++id) {
    graph::TensorRecord& record = tensors[id];
    if (record.storage == Storage::kInput && !record.is_read) {
      graph::complete_spec({"an input", record.spec.name}, record.spec);
    }
  }
}

const TensorSpec& Graph::spec(Tensor tensor) const {
  state().tensors.check_handle(tensor, "tensor");
  return state().tensors[tensor.id].spec;
}

}  // namespace treadle
