// Launches one scan over a batch: if that is cut, after its segments' transitions are composed.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "engines/delta_rule/chunked_plan.h"
#include "engines/engine.h"
#include "engines/row_window_map.h"

namespace treadle::engines::chunked {

/// The tensors at a scan's ends.
struct ScanEnds {
  /// O, or in reverse its gradient.
  std::optional<graph::Operand> output = {};
  std::optional<graph::Operand> first_state = {}, last_state = {}, state_slots = {};
};

class ScanLaunch {
 public:
  ScanLaunch(const graph::DeltaRule& problem, const ChunkPlan& plan, delta_rule::Scan scan,
             ScanEnds ends);

  /// The caller loads these with its own, so that all compile side by side.
  [[nodiscard]] std::vector<runtime::KernelRequest> requests() const;

  /// `kernels` start with those of `requests`.
  void run(std::span<const runtime::Kernel* const> kernels, const delta_rule::Problem& problem,
           const Workspace& workspace, const Execution& execution) const;

 private:
  /// Rows of an operand, or tiles of the workspace.
  class Source {
   public:
    /// (B, T, H, D).
    Source(const ChunkPlan& plan, const graph::Operand& tensor);
    static Source of_tiles(const ChunkPlan& plan, int columns);

    /// `tiles` is where they are, if that is the workspace.
    void bind(delta_rule::TileRows& rows, const void* tiles, const Execution& execution) const;
    void bind(delta_rule::Strided& rows, void* tiles, const Execution& execution) const;

   private:
    graph::Operand tensor_;
    /// For Hopper's kernels.
    std::optional<RowWindowMap> map_;
  };

  template <class Parameters>
  void run_with(std::span<const runtime::Kernel* const> kernels, const delta_rule::Problem& problem,
                const Workspace& workspace, const Execution& execution) const;
  template <class Parameters>
  void launch(const runtime::Kernel& kernel, Parameters& parameters, int columns,
              void* stream) const;

  ChunkPlan plan_;
  delta_rule::Scan scan_;
  ScanEnds ends_;
  Source erasers_, queries_, keys_, scores_, values_;
  std::optional<Source> output_;
};

}  // namespace treadle::engines::chunked
