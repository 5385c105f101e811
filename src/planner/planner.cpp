// Chooses an engine for each operation of a graph, and lays out the workspace.
#include <algorithm>
#include <optional>
#include <variant>

#include "graph/state.h"
#include "planner/state.h"
#include "runtime/context.h"
#include "support/text.h"

namespace treadle::planner {
namespace {

using engines::Engine;
using graph::Storage;
using support::concat;
using support::refuse;

template <class Problem>
using Engines = std::span<const Engine<Problem>* const>;

// Keeps intermediates as well aligned as a workspace from cudaMalloc.
constexpr std::size_t kIntermediateAlignment = 256;

std::string device_text(Device device) {
  return device.kind == Device::Kind::kCpu ? "the CPU" : concat("cuda:", device.index);
}

void check_results_are_wanted(const Graph::State& graph) {
  if (graph.nodes.empty()) refuse("the graph has no operation; add one before building it");
  const auto results_of = [](const auto& node) { return graph::results_of(node); };
  const auto is_needed = [&graph](Tensor result) { return graph.tensors[result.id].is_needed(); };
  for (std::size_t i = 0; i < graph.nodes.size(); ++i) {
    if (std::ranges::none_of(std::visit(results_of, graph.nodes[i]), is_needed)) {
      refuse("no result of operation ", i, " is used; pass one to Graph::output");
    }
  }
}

/// All of them, or the one that the caller named.
template <class Problem>
Engines<Problem> allowed_engines(const Problem& problem, const std::string& name) {
  const Engines<Problem> engines = engines::engines_for(problem);
  if (name.empty()) return engines;
  const auto found = std::ranges::find(engines, name, &Engine<Problem>::name);
  if (found != engines.end()) return {found, 1};
  std::string names;
  for (const auto* engine : engines) names += concat('"', engine->name, "\", ");
  refuse("engine is \"", name, "\"; it must be one of ", names, "or empty for the best");
}

template <class Problem>
const Engine<Problem>& choose_engine(const Problem& problem, Device device,
                                     const std::string& name) {
  std::string reasons;
  for (const auto* engine : allowed_engines(problem, name)) {
    const auto reason = engine->decline(problem, device);
    if (!reason) return *engine;
    reasons.append("\n  ").append(engine->name).append(": ").append(*reason);
  }
  throw Unsupported(
      concat("no engine serves this ", Problem::kName, " on ", device_text(device), reasons));
}

template <class Problem>
void add_step(Plan::State& plan, const Problem& problem, const PlanOptions& options) {
  const Engine<Problem>& engine = choose_engine(problem, plan.device, options.engine);
  // A failure here is the caller's to see: trying the next engine would hide it.
  const auto& step = plan.steps.emplace_back(engine.build(problem, plan.device, options.knobs));
  plan.engines.emplace_back(engine.name);
  plan.workspace_bytes = std::max(plan.workspace_bytes, step->workspace_bytes());
  for (const auto& [role, operand] : graph::operands_of(problem)) {
    Slot& slot = plan.slots[operand->id];
    if (!slot.is_used()) slot.role = role;
    slot.alignment = std::max(slot.alignment, step->alignment(*operand));
  }
  for (const auto* operand : graph::updated_by(problem)) plan.slots[operand->id].is_written = true;
}

void place_tensors(Plan::State& plan, const graph::TensorTable& tensors) {
  for (int id = 0; id < tensors.size(); ++id) {
    Slot& slot = plan.slots[id];
    slot.storage = tensors[id].storage;
    slot.name = tensors[id].spec.name;
    if (!slot.is_used()) continue;
    slot.footprint = graph::footprint_of(tensors[id].spec);
    if (slot.storage != Storage::kIntermediate) {
      slot.is_written |= slot.storage == Storage::kOutput;
      plan.bound.insert(slot.is_written ? plan.bound.begin() : plan.bound.end(), id);
    } else if (!slot.footprint.empty()) {
      slot.workspace_offset = (plan.workspace_bytes + kIntermediateAlignment - 1) /
                              kIntermediateAlignment * kIntermediateAlignment;
      plan.workspace_bytes = slot.workspace_offset + slot.footprint.span();
    }
  }
}

std::shared_ptr<const Plan::State> make_plan(const Graph::State& graph,
                                             const PlanOptions& options) {
  check_results_are_wanted(graph);

  auto plan = std::make_shared<Plan::State>();
  plan->device = options.device;
  plan->graph_tag = graph.tensors.tag();
  plan->slots.resize(graph.tensors.size());
  std::optional<runtime::ContextScope> scope;
  if (options.device.kind == Device::Kind::kCuda) {
    plan->context = runtime::primary_context(options.device.index);
    scope.emplace(plan->context);
  }
  for (const auto& any_problem : graph.problems) {
    std::visit([&](const auto& problem) { add_step(*plan, problem, options); }, any_problem);
  }
  place_tensors(*plan, graph.tensors);
  return plan;
}

}  // namespace
}  // namespace treadle::planner

treadle::Plan treadle::Graph::build(const PlanOptions& options) {
  validate();
  return Plan(planner::make_plan(state(), options));
}
