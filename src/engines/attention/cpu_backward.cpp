// The host side of CPU attention backward: gives each element of each gradient to one task.
//
// A task that has whole heads needs five products for each block of scores. Where there are too few
// heads to go round, dQ is divided by rows and dK and dV by keys, which takes seven.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <numeric>
#include <utility>

#include "engines/attention/batch_layout.h"
#include "engines/attention/cpu.h"
#include "engines/attention/cpu_host.h"
#include "engines/attention/cpu_task.h"

namespace treadle::engines {
namespace {

using cpu::BackwardTask;
using cpu::kBlockKeys;
using cpu::kChunkRows;
using cpu::Range;
using graph::AttentionBackwardProblem;
using graph::AttentionProblem;
using std::int64_t;
using tile::ceil_div;
using Part = BackwardTask::Part;

/// The keys of a divided task share the cost of loading each row.
constexpr int64_t kTaskKeys = 2 * kBlockKeys;

/// The fewest adjacent query heads that share no key head and no value head with any other.
int64_t head_family(const AttentionProblem& problem) {
  return std::lcm(problem.heads() / problem.k.dims[1], problem.heads() / problem.v.dims[1]);
}

/// Longer sequences are divided, since one would outlast a thread's share of the divided work. That
/// also bounds the threads' sums of dK and dV by the size of the batch.
int64_t most_undivided_keys(const AttentionProblem& problem, int threads) {
  int64_t keys = problem.batch() * problem.kv_extent();
  if (problem.k.ragged) keys = std::min(keys, problem.k.ragged->total_rows.value_or(keys));
  const int64_t families = problem.heads() / head_family(problem);
  const double share = static_cast<double>(keys) * static_cast<double>(families) / threads * 7 / 5;
  if (share >= static_cast<double>(problem.kv_extent())) return problem.kv_extent();
  return problem.k.ragged ? static_cast<int64_t>(share) : 0;
}

Range piece(int64_t index, int64_t size, int64_t total) {
  return Range{index * size, (index + 1) * size}.within({0, total});
}

class CpuAttentionBackward final : public Executable {
 public:
  CpuAttentionBackward(AttentionBackwardProblem problem, const cpu::Settings& settings)
      : problem_(std::move(problem)),
        differentiate_(settings.kernels->differentiate),
        group_(cpu::head_group(problem_.forward)),
        family_(head_family(problem_.forward)),
        undivided_keys_(most_undivided_keys(problem_.forward, settings.threads)),
        workers_(problem_.forward, settings.threads),
        score_function_(workers_.place_score_function(problem_.forward, settings, true)) {
    lay_out_scratch();
  }

  [[nodiscard]] std::size_t workspace_bytes() const override { return workers_.workspace_bytes(); }

  void run(const Execution& execution) const override {
    const attention::BackwardLayout batch = backward_layout(problem_, execution);
    const cpu::AttentionCall call =
        cpu::attention_call(problem_.forward, execution, score_function_);
    const BackwardTask blank = {call, problem_, batch, scratch_};
    run_sequences(blank, execution.workspace);
    if (problem_.bias_gradient) run_bias(blank, execution.workspace);
    if (problem_.sinks_gradient) run_sinks(blank, execution.workspace);
  }

 private:
  /// How one family of heads in one sequence is divided.
  struct Division {
    /// All that are read or written.
    int64_t rows, keys;
    bool whole;

    [[nodiscard]] int64_t key_tasks() const { return ceil_div(keys, kTaskKeys); }
    [[nodiscard]] int64_t tasks() const {
      return whole ? 1 : key_tasks() + ceil_div<int64_t>(rows, kChunkRows);
    }
  };

  [[nodiscard]] Division divide(const attention::BackwardLayout& batch, int index) const {
    const attention::BackwardSequence s = describe_backward_sequence(batch, index);
    return {.rows = int64_t{std::max(s.forward.q_length, s.q_gradient.rows)} * group_,
            .keys = std::max({s.forward.kv_length, s.k_gradient.rows, s.v_gradient.rows}),
            .whole = s.forward.kv_length <= undivided_keys_};
  }

  void run_sequences(const BackwardTask& blank, void* workspace) const {
    const int64_t families = problem_.forward.heads() / family_;
    const auto count = [&](int index) { return families * divide(blank.batch, index).tasks(); };
    const auto body = [&](int index, int64_t number, std::byte* scratch) {
      const Division division = divide(blank.batch, index);
      BackwardTask task = blank;
      task.scratch = scratch;
      task.group = group_;
      task.sequence = index;
      task.heads = piece(number / division.tasks(), family_, problem_.forward.heads());
      task.rows = {0, division.rows};
      task.keys = {0, division.keys};
      // First keys and last rows first: under a causal mask they take longest.
      const int64_t place = number % division.tasks();
      if (division.whole) {
        task.part = Part::kQKV;
      } else if (place < division.key_tasks()) {
        task.part = Part::kKV;
        task.keys = piece(place, kTaskKeys, division.keys);
      } else {
        task.part = Part::kQ;
        task.rows = piece(division.tasks() - 1 - place, kChunkRows, division.rows);
      }
      differentiate_(task);
    };
    workers_.run_by_sequence(workspace, blank.batch.sequence_count(), count, body);
  }

  void run_bias(const BackwardTask& blank, void* workspace) const {
    const auto& dims = problem_.bias_gradient->dims;
    const auto down = ceil_div<int64_t>(dims[2], kChunkRows);
    const auto across = ceil_div<int64_t>(dims[3], kBlockKeys);
    const auto body = [&](int64_t number, std::byte* scratch) {
      const int64_t matrix = number / (down * across);
      BackwardTask task = blank;
      task.scratch = scratch;
      task.part = Part::kBias;
      task.sequence = static_cast<int>(matrix / dims[1]);
      task.heads = piece(matrix % dims[1], 1, dims[1]);
      task.rows = piece(number / across % down, kChunkRows, dims[2]);
      task.keys = piece(number % across, kBlockKeys, dims[3]);
      differentiate_(task);
    };
    workers_.run(workspace, dims[0] * dims[1] * down * across, body);
  }

  void run_sinks(const BackwardTask& blank, void* workspace) const {
    workers_.run(workspace, problem_.forward.heads(), [&](int64_t head, std::byte* scratch) {
      BackwardTask task = blank;
      task.scratch = scratch;
      task.part = Part::kSinks;
      task.heads = {head, head + 1};
      differentiate_(task);
    });
  }

  void lay_out_scratch() {
    const AttentionProblem& forward = problem_.forward;
    const int64_t qk_stride = scratch_.qk_stride = workers_.whole_vectors(forward.qk_size());
    const int64_t v_stride = scratch_.v_stride = workers_.whole_vectors(forward.v_size());
    const int64_t widest = std::max(qk_stride, v_stride);
    // Filling unused rows can take a task past the extent.
    const int64_t rows = problem_.fill_unused_rows
                             ? kChunkRows
                             : std::clamp<int64_t>(forward.q_extent() * group_, 1, kChunkRows);
    const int64_t block = std::min<int64_t>(kBlockKeys, forward.kv_extent());
    const int64_t keys = std::min(std::max(undivided_keys_, kTaskKeys), forward.kv_extent());
    const int64_t strip = std::min<int64_t>(rows, cpu::kBackwardStripRows);

    scratch_.q = workers_.take(rows * qk_stride);
    scratch_.output_gradient = workers_.take(rows * v_stride);
    scratch_.output = workers_.take(v_stride);
    scratch_.zeros = workers_.take(widest);
    scratch_.keys = workers_.take(block * workers_.whole_panels(forward.qk_size()));
    scratch_.transposed_keys = workers_.take(workers_.whole_panels(block) * qk_stride);
    scratch_.transposed_values = workers_.take(workers_.whole_panels(block) * v_stride);
    scratch_.staging = workers_.take(workers_.whole_vectors(1) * widest);
    scratch_.weights = workers_.take(strip * cpu::kScoreStride);
    scratch_.score_gradients = workers_.take(strip * cpu::kScoreStride);
    scratch_.q_gradient = workers_.take(rows * qk_stride);
    scratch_.k_gradient = workers_.take(keys * qk_stride);
    scratch_.v_gradient = workers_.take(keys * v_stride);
    scratch_.bias_gradient = workers_.take(problem_.bias_gradient ? rows * kBlockKeys : 0);
  }

  AttentionBackwardProblem problem_;
  void (*differentiate_)(const BackwardTask&);
  int group_;
  int64_t family_;
  int64_t undivided_keys_;
  cpu::Workers workers_;
  std::vector<cpu::PlacedEvaluator> score_function_;
  cpu::BackwardScratch scratch_ = {};
};

std::unique_ptr<Executable> build(const AttentionBackwardProblem& problem, Device /*device*/,
                                  const Knobs& knobs) {
  return std::make_unique<CpuAttentionBackward>(problem,
                                                cpu::choose_settings(problem.forward, knobs));
}

}  // namespace

const AttentionBackwardEngine kCpuAttentionBackward = {
    .name = "cpu", .decline = cpu::decline_attention, .build = build};

}  // namespace treadle::engines
