#include "engines/matmul/group_table.h"

#include <algorithm>

#include "engines/integers.h"
#include "engines/kernel_text.h"
#include "runtime/device.h"

namespace treadle::engines {

runtime::KernelRequest group_table_request(int capability) {
  return {portable_source({.entry = "group_table",
                           .header = "matmul/group_table.cuh",
                           .name_space = "treadle::matmul",
                           .parameter_type = "GroupTableParameters",
                           .launch_bounds = "kGroupTableThreads",
                           .body = "write_group_table(parameters);"},
                          capability),
          matmul::kGroupTableThreads / 32 * 4};
}

GroupTableLaunch::GroupTableLaunch(const graph::MatmulProblem& problem, int run_rows, int device)
    : GroupTableLaunch(problem.groups.value(),  // NOLINT(bugprone-unchecked-optional-access)
                       problem.groups_rows() ? problem.rows() : problem.depth(),
                       problem.groups_rows() ? run_rows : 0, problem.batch(), device) {}

GroupTableLaunch::GroupTableLaunch(const graph::Groups& groups, std::int64_t rows, int run_rows,
                                   std::int64_t batch, int device) {
  parameters_ = {.table = nullptr,
                 .offsets = integers_of(groups.offsets, nullptr),
                 .offset_count = static_cast<int>(groups.offsets.dims[0]),
                 .groups = static_cast<int>(groups.count),
                 .batch = static_cast<int>(batch),
                 .rows = static_cast<int>(rows),
                 .run_rows = run_rows};
  offsets_id_ = groups.offsets.id;
  most_runs_ = run_rows == 0 ? groups.count : std::min(rows, rows / run_rows + groups.count);
  const int capability = runtime::device_facts(device).capability;
  overlaps_previous_ = capability >= 90;
  const auto request = group_table_request(capability);
  kernel_ = &runtime::load_kernel(request.source, request.shared_bytes, device);
}

matmul::GroupTable* GroupTableLaunch::run(const Execution& execution) const {
  matmul::GroupTableParameters p = parameters_;
  p.table = static_cast<matmul::GroupTable*>(execution.workspace);
  p.offsets.data = execution.addresses[offsets_id_];
  kernel_->launch({.threads = matmul::kGroupTableThreads, .overlaps_previous = overlaps_previous_},
                  &p, execution.stream);
  return p.table;
}

matmul::RowIndices bind_indices(const std::optional<graph::RowIndices>& indices,
                                const Execution& execution) {
  if (!indices) return {};
  return {integers_of(indices->indices, execution.addresses[indices->indices.id]),
          static_cast<int>(indices->rows)};
}

}  // namespace treadle::engines
