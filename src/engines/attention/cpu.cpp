// The host side of CPU attention forward: divides the rows into tasks.
#include "engines/attention/cpu.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>

#include "engines/attention/batch_layout.h"
#include "engines/attention/cpu_host.h"
#include "engines/attention/cpu_task.h"

namespace treadle::engines {
namespace {

using graph::AttentionProblem;
using std::int64_t;
using tile::ceil_div;

/// Large tasks pack K and V less often, so they are halved only to keep every thread busy.
int rows_per_task(const AttentionProblem& problem, int group, int threads) {
  const int64_t rows = problem.q_extent() * group;
  const int64_t groups = problem.batch() * problem.heads() / group;
  int size = cpu::kMostTaskRows;
  for (; size > 4 && threads > 1; size /= 2) {
    const int64_t wanted = int64_t{threads} * (size > 64 ? 4 : 1);
    if (groups >= wanted || groups * ceil_div<int64_t>(rows, size) >= wanted) break;
  }
  return static_cast<int>(std::clamp<int64_t>(rows, 1, size));
}

class CpuAttention final : public Executable {
 public:
  CpuAttention(AttentionProblem problem, const cpu::Settings& settings)
      : problem_(std::move(problem)),
        attend_(settings.kernels->attend),
        group_(cpu::head_group(problem_)),
        task_rows_(rows_per_task(problem_, group_, settings.threads)),
        workers_(problem_, settings.threads) {
    lay_out_scratch();
  }

  [[nodiscard]] std::size_t workspace_bytes() const override { return workers_.workspace_bytes(); }

  void run(const Execution& execution) const override {
    const attention::BatchLayout layout = batch_layout(problem_, execution);
    const cpu::AttentionCall call = cpu::attention_call(problem_, execution);
    const auto count = [&](int index) {
      return problem_.heads() / group_ * tasks_per_group(describe_sequence(layout, index));
    };
    const auto attend = [&](int index, int64_t task, std::byte* scratch) {
      const attention::Sequence sequence = describe_sequence(layout, index);
      const int64_t tasks = tasks_per_group(sequence);
      // Last rows first: under a causal mask they take longest.
      const int64_t first_row = (tasks - 1 - task % tasks) * task_rows_;
      attend_({.call = call,
               .sequence = sequence,
               .first_head = static_cast<int>(task / tasks * group_),
               .group = group_,
               .first_row = first_row,
               .rows = static_cast<int>(
                   std::min<int64_t>(task_rows_, int64_t{sequence.rows()} * group_ - first_row)),
               .layout = scratch_,
               .scratch = scratch});
    };
    workers_.run_by_sequence(execution.workspace, layout.sequence_count(), count, attend);
  }

 private:
  [[nodiscard]] int64_t tasks_per_group(const attention::Sequence& sequence) const {
    return ceil_div<int64_t>(int64_t{sequence.rows()} * group_, task_rows_);
  }

  void lay_out_scratch() {
    const int64_t keys = std::min<int64_t>(cpu::kBlockKeys, problem_.kv_extent());
    scratch_.q_stride = workers_.whole_vectors(problem_.qk_size());
    scratch_.output_stride = workers_.whole_vectors(problem_.v_size());
    scratch_.q = workers_.take(task_rows_ * scratch_.q_stride);
    scratch_.output = workers_.take(task_rows_ * scratch_.output_stride);
    scratch_.keys = workers_.take(workers_.whole_panels(keys) * scratch_.q_stride);
    scratch_.values = workers_.take(keys * workers_.whole_panels(problem_.v_size()));
    scratch_.staging = workers_.take(workers_.whole_vectors(1) * scratch_.q_stride);
    scratch_.scores = workers_.take(int64_t{cpu::kStripRows} * cpu::kBlockKeys);
  }

  AttentionProblem problem_;
  void (*attend_)(const cpu::AttentionTask&);
  int group_;
  int task_rows_;
  cpu::Workers workers_;
  cpu::AttentionScratch scratch_ = {};
};

std::unique_ptr<Executable> build(const AttentionProblem& problem, Device /*device*/,
                                  const Knobs& knobs) {
  return std::make_unique<CpuAttention>(problem, cpu::choose_settings(problem, knobs));
}

}  // namespace

const AttentionEngine kCpuAttention = {.name = "cpu", .decline = cpu::decline, .build = build};

}  // namespace treadle::engines
