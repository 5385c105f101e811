#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "engines/engine.h"
#include "graph/footprint.h"
#include "graph/tensors.h"
#include "treadle/plan.h"

namespace treadle {

namespace planner {

inline constexpr int kWorkspaceAlignment = 16;

/// What a plan knows of one tensor.
struct Slot {
  graph::Storage storage = graph::Storage::kInput;
  /// An output, or an input that an operation writes in place.
  bool is_written = false;
  /// Its part in the first operation that uses it. Empty if none does.
  std::string_view role;
  std::string name;
  graph::Footprint footprint;
  /// In bytes; a power of two.
  int alignment = 1;
  /// Of an intermediate.
  std::size_t workspace_offset = 0;
  /// Of a view that lies within another tensor. The offset is in bytes.
  std::optional<graph::Alias> alias;

  [[nodiscard]] bool is_used() const { return !role.empty(); }
  [[nodiscard]] graph::Label label() const { return {is_used() ? role : "a tensor", name}; }
};

}  // namespace planner

struct Plan::State {
  Device device;
  /// The GPU's primary context; null on the CPU.
  void* context = nullptr;
  /// The `Tensor::graph` of the handles it accepts.
  std::uint32_t graph_tag = 0;
  /// How many tensors the graph had.
  int graph_tensors = 0;
  /// By tensor id: the graph's tensors, then the plan's own.
  std::vector<planner::Slot> slots;
  /// The ids of the tensors that the caller must bind, written ones first.
  std::vector<int> bound;
  std::vector<std::unique_ptr<engines::Executable>> steps;
  std::vector<std::string> engines;
  std::string explanation;
  bool checks_overlap = true;
  /// Scratch for one step at a time, followed by the intermediates.
  std::size_t workspace_bytes = 0;
  /// What the steps can do without. It comes last.
  std::size_t spare_bytes = 0;
  /// Then any workspace that lacks it will do, and not only one of the least size.
  bool has_large_spare = false;
};

}  // namespace treadle
