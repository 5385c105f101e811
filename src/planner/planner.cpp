// Builds the steps of a graph, and lays out the workspace.
#include <algorithm>
#include <map>
#include <optional>
#include <variant>

#include "graph/state.h"
#include "planner/chains.h"
#include "planner/choice.h"
#include "planner/conv_prologue.h"
#include "planner/neighbours.h"
#include "planner/norms.h"
#include "planner/state.h"
#include "runtime/context.h"
#include "runtime/device.h"
#include "runtime/generations.h"
#include "runtime/partition.h"
#include "support/text.h"
#include "tile/scalars.h"

namespace treadle::planner {
namespace {

using graph::Storage;
using support::refuse;

// Keeps intermediates as well aligned as a workspace from cudaMalloc.
constexpr std::size_t kIntermediateAlignment = 256;

/// The part of the device that is current. Refuses a GPU that no engine serves.
runtime::SmLimit enter(Device device) {
  if (device.kind == Device::Kind::kCpu) return runtime::SmLimit(runtime::kWholeGpu);
  const runtime::DeviceFacts& facts = runtime::device_facts(device.index);
  if (facts.capability < runtime::kOldestCapability) {
    throw Unsupported(
        support::concat("cuda:", device.index, " (", facts.name, ") has compute capability ",
                        facts.capability / 10, '.', facts.capability % 10,
                        "; Treadle needs 8.0 (Ampere) or later, or tensors on the CPU"));
  }
  return runtime::SmLimit(runtime::sms_of_stream(device.index, nullptr));
}

Schedule schedule_of(const Graph::State& graph, const PlanOptions& options) {
  const Device device = options.device;
  if (graph.nodes.empty()) refuse("the graph has no operation; add one before building it");
  const auto is_needed = [&graph](Tensor result) { return graph.tensors[result.id].is_needed(); };
  for (std::size_t i = 0; i < graph.nodes.size(); ++i) {
    if (std::ranges::none_of(graph::results_of_any(graph.nodes[i]), is_needed)) {
      refuse("no result of operation ", i, " is used; pass one to Graph::output");
    }
  }
  Schedule schedule = split_with_norms(graph);
  chain_regions(graph, schedule.steps, [device](const codegen::RowChain& chain) {
    const auto accepts = [&](const auto* engine) { return !engine->decline(chain, device); };
    return std::ranges::any_of(engines::engines_for(chain), accepts);
  });
  absorb_regions(graph.tensors, schedule.steps);
  absorb_conv_prologues(graph.tensors, schedule.steps, options);
  return schedule;
}

std::string explain(const Graph::State& graph, std::size_t index, const Step& step,
                    const Choice& choice, const engines::Executable& executable) {
  std::string text = "step " + std::to_string(index) + ": " + std::string(step.name());
  if (const auto* region = std::get_if<codegen::Region>(&step.problem)) {
    text += support::concat(" over ", region->dims);
  }
  text.append(", engine ").append(choice.engine);
  for (const auto& [name, value] : choice.knobs)
    text += ", " + name + " = " + std::to_string(value);
  std::string fused;
  for (const int node : step.nodes) {
    const auto mention = [&]<class Node>(const Node& any) {
      if constexpr (graph::Fused<Node>) {
        fused.append(fused.empty() ? "\n  fuses " : ", ").append(graph::name_of(any));
        fused += " (" + std::to_string(node) + ")";
      }
    };
    std::visit(mention, graph.nodes[node]);
  }
  return text + fused + '\n' + executable.details() + choice.others;
}

void add_step(Plan::State& plan, const graph::TensorTable& tensors, const Step& step,
              const Choice& choice) {
  // A failure here is the caller's to see: trying the next engine would hide it.
  const auto& executable = plan.steps.emplace_back(choice.build(choice.knobs));
  plan.engines.emplace_back(choice.engine);
  plan.workspace_bytes = std::max(plan.workspace_bytes, executable->workspace_bytes());
  plan.spare_bytes = std::max(plan.spare_bytes, executable->spare_bytes());
  plan.has_large_spare |= executable->has_large_spare();
  for (const auto& [role, operand] : step.operands()) {
    for (const int id : {operand->id, owner_of(tensors, operand->id)}) {
      Slot& slot = plan.slots[id];
      if (!slot.is_used()) slot.role = role;
      slot.alignment = std::max(slot.alignment, executable->alignment(*operand));
    }
  }
  const auto updated_by = [](const auto& problem) { return graph::updated_by(problem); };
  for (const auto* operand : std::visit(updated_by, step.problem)) {
    plan.slots[operand->id].is_written = true;
  }
}

void describe_tensors(Plan::State& plan, const graph::TensorTable& tensors,
                      const Schedule& schedule) {
  for (int id = 0; id < std::ssize(plan.slots); ++id) {
    Slot& slot = plan.slots[id];
    const bool is_temporary = id >= tensors.size();
    const TensorSpec& spec =
        is_temporary ? schedule.temporaries[id - tensors.size()] : tensors[id].spec;
    slot.storage = is_temporary ? Storage::kIntermediate : tensors[id].storage;
    slot.name = spec.name;
    if (!slot.is_used()) continue;
    slot.footprint = graph::footprint_of(spec);
    if (slot.storage != Storage::kIntermediate) {
      slot.is_written |= slot.storage == Storage::kOutput;
      plan.bound.insert(slot.is_written ? plan.bound.begin() : plan.bound.end(), id);
    } else if (!is_temporary && tensors[id].alias) {
      slot.alias = {tensors[id].alias->base, tensors[id].alias->offset * bits_in(spec.type) / 8};
    }
  }
}

/// Gives each intermediate the first gap that holds it, from its first step to its last.
void place_intermediates(Plan::State& plan, const graph::TensorTable& tensors,
                         const std::vector<Step>& steps) {
  std::vector<std::vector<int>> starting(steps.size());
  std::map<int, std::size_t> last_step;
  for (std::size_t step = 0; step < steps.size(); ++step) {
    for (const auto& use : steps[step].operands()) {
      const int id = owner_of(tensors, use.operand->id);
      const Slot& slot = plan.slots[id];
      if (slot.storage != Storage::kIntermediate || slot.footprint.empty()) continue;
      if (last_step.insert_or_assign(id, step).second) starting[step].push_back(id);
    }
  }

  const std::size_t start = tile::round_up(plan.workspace_bytes, kIntermediateAlignment);
  std::map<std::size_t, int> live_by_offset;
  for (std::size_t step = 0; step < steps.size(); ++step) {
    std::erase_if(live_by_offset, [&](const auto& live) { return last_step[live.second] < step; });
    for (const int id : starting[step]) {
      const std::size_t bytes = plan.slots[id].footprint.span();
      std::size_t offset = start;
      for (const auto& [taken, other] : live_by_offset) {
        if (offset + bytes <= taken) break;
        offset = tile::round_up(taken + plan.slots[other].footprint.span(), kIntermediateAlignment);
      }
      live_by_offset[offset] = id;
      plan.slots[id].workspace_offset = offset;
      plan.workspace_bytes = std::max(plan.workspace_bytes, offset + bytes);
    }
  }
}

std::shared_ptr<const Plan::State> make_plan(const Graph::State& graph,
                                             const PlanOptions& options) {
  const Schedule schedule = schedule_of(graph, options);

  auto plan = std::make_shared<Plan::State>();
  plan->device = options.device;
  plan->checks_overlap = options.check_overlap;
  plan->graph_tag = graph.tensors.tag();
  plan->graph_tensors = graph.tensors.size();
  plan->slots.resize(graph.tensors.size() + schedule.temporaries.size());
  std::optional<runtime::ContextScope> scope;
  if (options.device.kind == Device::Kind::kCuda) {
    plan->context = runtime::primary_context(options.device.index);
    scope.emplace(plan->context);
  }
  const std::vector<Choice> choices = choose_engines(schedule.steps, options);
  for (std::size_t i = 0; i < choices.size(); ++i) {
    add_step(*plan, graph.tensors, schedule.steps[i], choices[i]);
    plan->explanation += explain(graph, i, schedule.steps[i], choices[i], *plan->steps.back());
  }
  describe_tensors(*plan, graph.tensors, schedule);
  place_intermediates(*plan, graph.tensors, schedule.steps);
  return plan;
}

}  // namespace
}  // namespace treadle::planner

namespace treadle {

void Graph::check_support(const PlanOptions& options) {
  validate();
  const runtime::SmLimit limit = planner::enter(options.device);
  planner::choose_engines(planner::schedule_of(state(), options).steps, options);
}

std::vector<PlanOptions> Graph::candidates(Device device) {
  validate();
  const runtime::SmLimit limit = planner::enter(device);
  return planner::list_candidates(planner::schedule_of(state(), {device, {}, {}}).steps, device);
}

Plan Graph::build(const PlanOptions& options) {
  validate();
  const runtime::SmLimit limit = planner::enter(options.device);
  return Plan(planner::make_plan(state(), options));
}

}  // namespace treadle
