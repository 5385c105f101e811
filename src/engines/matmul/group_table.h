// The first launch of a grouped matmul on a GPU, which writes its table to the workspace.
#pragma once

#include "engines/engine.h"
#include "graph/matmul_node.h"
#include "matmul/group_table.h"
#include "runtime/kernel.h"

namespace treadle::engines {

runtime::KernelRequest group_table_request(int capability);

class GroupTableLaunch {
 public:
  /// `run_rows` is what a row of tiles spans. It is ignored along the depth.
  GroupTableLaunch(const graph::MatmulProblem& problem, int run_rows, int device);
  /// A `run_rows` of 0 makes each group one run.
  GroupTableLaunch(const graph::Groups& groups, std::int64_t rows, int run_rows, std::int64_t batch,
                   int device);

  [[nodiscard]] std::int64_t most_runs() const { return most_runs_; }
  [[nodiscard]] std::size_t workspace_bytes() const {
    return sizeof(matmul::GroupTable) + most_runs_ * sizeof(matmul::GroupRun);
  }
  /// The table is at the start of the workspace.
  matmul::GroupTable* run(const Execution& execution) const;

 private:
  matmul::GroupTableParameters parameters_;
  int offsets_id_;
  std::int64_t most_runs_;
  bool overlaps_previous_;
  const runtime::Kernel* kernel_;
};

/// Null indices if there are none.
matmul::RowIndices bind_indices(const std::optional<graph::RowIndices>& indices,
                                const Execution& execution);

}  // namespace treadle::engines
