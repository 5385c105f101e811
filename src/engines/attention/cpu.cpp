// The host side of CPU attention forward: divides the rows into tasks, or the keys if rows are few.
#include "engines/attention/cpu.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>

#include "engines/attention/batch_layout.h"
#include "engines/attention/cpu_host.h"
#include "engines/attention/cpu_task.h"
#include "engines/attention/ragged_tables.h"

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

/// How many segments of keys each group of heads has room for, if they are to be tasks of their
/// own, and otherwise 0. Few rows cannot be divided without reading the keys several times.
int64_t segments_to_spread(const AttentionProblem& problem, int group, int threads) {
  constexpr double kMostStateElements = 1 << 24;
  const int64_t segments = ceil_div<int64_t>(problem.kv_extent(), cpu::kSegmentKeys);
  const double elements = static_cast<double>(problem.batch() * problem.heads()) *
                          static_cast<double>(problem.q_extent() * segments) *
                          static_cast<double>(problem.v_size());
  const bool few_rows = problem.q_extent() * group <= cpu::kMostTaskRows / 2;
  return threads > 1 && few_rows && segments > 1 && elements <= kMostStateElements ? segments : 0;
}

class CpuAttention final : public Executable {
 public:
  CpuAttention(AttentionProblem problem, const cpu::Settings& settings)
      : problem_(std::move(problem)),
        attend_(settings.kernels->attend),
        group_(cpu::head_group(problem_)),
        groups_(problem_.heads() / group_),
        spread_segments_(segments_to_spread(problem_, group_, settings.threads)),
        task_rows_(rows_per_task(problem_, group_, spread_segments_ > 0 ? 1 : settings.threads)),
        workers_(problem_, settings.threads),
        score_function_(workers_.place_score_function(problem_, settings, false)) {
    lay_out_scratch();
  }

  [[nodiscard]] std::size_t workspace_bytes() const override { return workers_.workspace_bytes(); }

  void run(const Execution& execution) const override {
    const attention::BatchLayout layout = batch_layout(problem_, execution);
    const cpu::AttentionCall call = cpu::attention_call(problem_, execution, score_function_);
    if (spread_segments_ > 0) attend_segments(layout, call, execution.workspace);
    attend_rows(layout, call, execution.workspace);
  }

 private:
  void attend_segments(const attention::BatchLayout& layout, const cpu::AttentionCall& call,
                       void* workspace) const {
    const auto count = [&](int index) {
      return groups_ * segment_tasks(describe_sequence(layout, index));
    };
    const auto attend = [&](int index, int64_t task, std::byte* scratch) {
      const attention::Sequence sequence = describe_sequence(layout, index);
      attend_({.call = call,
               .sequence = sequence,
               .first_head = static_cast<int>(task % groups_ * group_),
               .group = group_,
               .first_row = 0,
               .rows = sequence.q_length * group_,
               .layout = scratch_,
               .scratch = scratch,
               .segments = segment_states(workspace, sequence, task % groups_),
               .only_segment = static_cast<int>(task / groups_)});
    };
    workers_.run_by_sequence(workspace, layout.batch, count, attend);
  }

  void attend_rows(const attention::BatchLayout& layout, const cpu::AttentionCall& call,
                   void* workspace) const {
    const auto count = [&](int index) {
      return groups_ * row_tasks(describe_sequence(layout, index));
    };
    const auto attend = [&](int index, int64_t task, std::byte* scratch) {
      const attention::Sequence sequence = describe_sequence(layout, index);
      const int64_t tasks = row_tasks(sequence);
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
               .scratch = scratch,
               .segments = segment_states(workspace, sequence, task / tasks)});
    };
    workers_.run_by_sequence(workspace, layout.sequence_count(), count, attend);
  }

  /// For each group of heads.
  [[nodiscard]] int64_t row_tasks(const attention::Sequence& sequence) const {
    return ceil_div<int64_t>(int64_t{sequence.rows()} * group_, task_rows_);
  }
  [[nodiscard]] int64_t segment_tasks(const attention::Sequence& sequence) const {
    const bool spreads =
        spread_segments_ > 0 && sequence.q_length > 0 && sequence.kv_length > cpu::kSegmentKeys;
    return spreads ? ceil_div(sequence.kv_length, cpu::kSegmentKeys) : 0;
  }

  [[nodiscard]] int64_t state_elements_per_group() const {
    return spread_segments_ * task_rows_ * scratch_.state_stride;
  }
  [[nodiscard]] std::byte* segment_states(void* workspace, const attention::Sequence& sequence,
                                          int64_t group) const {
    if (segment_tasks(sequence) == 0) return nullptr;
    return workers_.shared(workspace,
                           (sequence.batch * groups_ + group) * state_elements_per_group());
  }

  void lay_out_scratch() {
    const int64_t keys = std::min<int64_t>(cpu::kBlockKeys, problem_.kv_extent());
    scratch_.q_stride = workers_.whole_vectors(problem_.qk_size());
    if (problem_.qv) scratch_.q_stride += workers_.whole_vectors(problem_.v_size());
    scratch_.state_stride = workers_.whole_vectors(problem_.v_size()) + workers_.whole_vectors(2);
    scratch_.q = workers_.take(task_rows_ * scratch_.q_stride);
    scratch_.total = workers_.take(task_rows_ * scratch_.state_stride);
    scratch_.segment = workers_.take(task_rows_ * scratch_.state_stride);
    scratch_.keys = workers_.take(workers_.whole_panels(keys) * scratch_.q_stride);
    scratch_.values = workers_.take(keys * workers_.whole_panels(problem_.v_size()));
    scratch_.staging = workers_.take(workers_.whole_vectors(1) * scratch_.q_stride);
    scratch_.scores = workers_.take(int64_t{cpu::kStripRows} * cpu::kBlockKeys);
    workers_.share(problem_.batch() * groups_ * state_elements_per_group());
  }

  AttentionProblem problem_;
  void (*attend_)(const cpu::AttentionTask&);
  int group_;
  int64_t groups_;
  int64_t spread_segments_;
  int task_rows_;
  cpu::Workers workers_;
  std::vector<cpu::PlacedEvaluator> score_function_;
  cpu::AttentionScratch scratch_ = {};
};

std::unique_ptr<Executable> build(const AttentionProblem& problem, Device /*device*/,
                                  const Knobs& knobs) {
  return std::make_unique<CpuAttention>(problem, cpu::choose_settings(problem, knobs));
}

}  // namespace

const AttentionEngine kCpuAttention = {
    .name = "cpu", .decline = cpu::decline_attention, .build = with_ragged_tables<build>};

}  // namespace treadle::engines
