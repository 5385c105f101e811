// Checks the buffers of one execution, then runs the steps. Every call pays for this, so the path
// that succeeds takes no lock and builds no text.
#include "treadle/plan.h"

#include <algorithm>
#include <array>
#include <span>

#include "planner/state.h"
#include "runtime/context.h"
#include "support/text.h"
#include "tile/scalars.h"

namespace treadle {
namespace {

using graph::Storage;
using planner::Slot;
using support::refuse;

// A graph with more tensors than this keeps their addresses on the heap.
constexpr std::size_t kInlineTensors = 128;

// Its address marks a tensor that has no binding yet, since null is a legal one.
char unbound;

std::uintptr_t number(const void* address) { return reinterpret_cast<std::uintptr_t>(address); }

std::int64_t distance(const void* from, const void* to) {
  return static_cast<std::int64_t>(number(to) - number(from));
}

void collect_bindings(const Plan::State& plan, const std::vector<Binding>& bindings,
                      std::span<void*> addresses) {
  std::ranges::fill(addresses, &unbound);
  for (std::size_t i = 0; i < bindings.size(); ++i) {
    const auto& [tensor, data] = bindings[i];
    if (tensor.graph != plan.graph_tag || tensor.id < 0 || tensor.id >= plan.graph_tensors) {
      refuse("bindings[", i, "] (id ", tensor.id,
             ") is not a tensor of the graph that built this plan");
    }
    const Slot& slot = plan.slots[tensor.id];
    if (slot.storage == Storage::kIntermediate) {
      refuse("bindings[", i, "] is a result that is not an output of the graph; pass it to ",
             "Graph::output before building, or leave it unbound");
    }
    if (addresses[tensor.id] != &unbound) {
      refuse(slot.label(), " is bound twice, the second time by bindings[", i, "]; bind it once");
    }
    addresses[tensor.id] = const_cast<void*>(data);
  }
}

void check_address(const Slot& slot, const void* address) {
  if (address == &unbound) refuse(slot.label(), " is not bound; add it to the bindings");
  if (slot.footprint.empty()) return;
  if (address == nullptr) {
    refuse(slot.label(), " is bound to null; only a tensor with no elements may be");
  }
  if ((number(address) & (slot.alignment - 1)) != 0) {
    refuse(slot.label(), " is at ", address, "; it must be aligned to ", slot.alignment, " bytes");
  }
}

std::size_t spare_offset(const Plan::State& plan) {
  return tile::round_up<std::size_t>(plan.workspace_bytes, 256);
}

void check_workspace(const Plan::State& plan, Workspace workspace, std::size_t needed,
                     std::span<void* const> addresses) {
  if (workspace.bytes < needed) {
    refuse("workspace has ", workspace.bytes, " bytes; this plan needs ", needed);
  }
  if (workspace.data == nullptr) refuse("workspace is null; this plan needs ", needed, " bytes");
  if (number(workspace.data) % planner::kWorkspaceAlignment != 0) {
    refuse("workspace is at ", workspace.data, "; it must be aligned to ",
           planner::kWorkspaceAlignment, " bytes");
  }
  if (!plan.checks_overlap) return;
  const graph::Footprint used(static_cast<std::int64_t>(needed));
  for (const int id : plan.bound) {
    if (used.overlaps(plan.slots[id].footprint, distance(workspace.data, addresses[id]))) {
      refuse("workspace at ", workspace.data, " overlaps ", plan.slots[id].label(), " at ",
             addresses[id], "; give it memory of its own");
    }
  }
}

void check_outputs_are_apart(const Plan::State& plan, std::span<void* const> addresses) {
  for (auto output = plan.bound.begin(); output != plan.bound.end(); ++output) {
    const Slot& slot = plan.slots[*output];
    if (!slot.is_written) break;
    for (auto other = output + 1; other != plan.bound.end(); ++other) {
      if (slot.footprint.overlaps(plan.slots[*other].footprint,
                                  distance(addresses[*output], addresses[*other]))) {
        refuse(slot.label(), " at ", addresses[*output], " overlaps ", plan.slots[*other].label(),
               " at ", addresses[*other], "; ",
               slot.storage == Storage::kOutput ? "a result" : "a tensor written in place",
               " may share no memory with another tensor");
      }
    }
  }
}

void place_intermediates(const Plan::State& plan, void* workspace, std::span<void*> addresses) {
  for (std::size_t id = 0; id < addresses.size(); ++id) {
    const Slot& slot = plan.slots[id];
    if (slot.storage != Storage::kIntermediate) continue;
    if (slot.footprint.empty()) {
      addresses[id] = nullptr;
    } else if (slot.alias) {
      addresses[id] = static_cast<char*>(addresses[slot.alias->base]) + slot.alias->offset;
    } else {
      addresses[id] = static_cast<char*>(workspace) + slot.workspace_offset;
    }
    check_address(slot, addresses[id]);
  }
}

void run_steps(const Plan::State& plan, const engines::Execution& execution) {
  for (const auto& step : plan.steps) step->run(execution);
}

}  // namespace

Plan::Plan(std::shared_ptr<const State> state) : state_(std::move(state)) {}

const Plan::State& Plan::state() const {
  if (!state_) refuse("this Plan was moved from; use the one it was moved to");
  return *state_;
}

std::size_t Plan::workspace_bytes() const {
  const State& plan = state();
  return plan.spare_bytes > 0 ? spare_offset(plan) + plan.spare_bytes : plan.workspace_bytes;
}

std::size_t Plan::least_workspace_bytes() const { return state().workspace_bytes; }

const std::vector<std::string>& Plan::engines() const { return state().engines; }

const std::string& Plan::explain() const { return state().explanation; }

void Plan::execute(const std::vector<Binding>& bindings, Workspace workspace, void* stream) const {
  const State& plan = state();
  const std::size_t count = plan.slots.size();
  std::array<void*, kInlineTensors> few;
  std::vector<void*> many(count > few.size() ? count : 0);
  const std::span addresses(many.empty() ? few.data() : many.data(), count);

  collect_bindings(plan, bindings, addresses);
  for (const int id : plan.bound) check_address(plan.slots[id], addresses[id]);
  const bool has_spare = plan.has_large_spare
                             ? workspace.bytes >= workspace_bytes()
                             : plan.spare_bytes > 0 && workspace.bytes != plan.workspace_bytes;
  const std::size_t needed = has_spare ? workspace_bytes() : plan.workspace_bytes;
  if (needed > 0) check_workspace(plan, workspace, needed, addresses);
  if (plan.checks_overlap) check_outputs_are_apart(plan, addresses);
  place_intermediates(plan, workspace.data, addresses);

  if (plan.device.kind == Device::Kind::kCpu) {
    run_steps(plan, {.addresses = addresses, .workspace = workspace.data});
    return;
  }
  const runtime::ContextScope scope(plan.context, plan.device.index, stream);
  void* const spare = has_spare ? static_cast<char*>(workspace.data) + spare_offset(plan) : nullptr;
  run_steps(plan, {addresses, workspace.data, stream, spare});
}

}  // namespace treadle
