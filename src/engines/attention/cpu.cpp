// The host side of CPU attention: divides the rows into tasks and the workspace among threads.
#include "engines/attention/cpu.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <numeric>
#include <string>
#include <utility>

#include "engines/attention/batch_layout.h"
#include "engines/attention/cpu_task.h"
#include "engines/cpu/matmul.h"
#include "engines/cpu/target.h"
#include "engines/cpu/thread_pool.h"
#include "treadle/error.h"

namespace treadle::engines {
namespace {

using graph::AttentionProblem;
using std::int64_t;
using tile::ceil_div;
using tile::round_up;

constexpr int kWidestVectorBytes = 64;

struct Settings {
  int threads = 0;
  int vector_bytes = cpu::widest_vector_bytes();
};

Settings read_knobs(const Knobs& knobs) {
  Settings settings;
  for (const auto& [name, value] : knobs) {
    const std::string given = "cpu attention: knob \"" + name + "\" = " + std::to_string(value);
    if (name == "threads") {
      if (value < 1 || value > cpu::kMostThreads) {
        throw InvalidArgument(given + " is out of range; use 1 to " +
                              std::to_string(cpu::kMostThreads));
      }
      settings.threads = static_cast<int>(value);
    } else if (name == "vector_bytes") {
      const int widest = cpu::widest_vector_bytes();
      if ((value != 16 && value != 32 && value != 64) || value > widest) {
        throw InvalidArgument(given +
                              " is out of range; this processor takes a power of two from " +
                              "16 to " + std::to_string(widest));
      }
      settings.vector_bytes = static_cast<int>(value);
    } else {
      throw InvalidArgument(given + " is unknown; the knobs are threads and vector_bytes");
    }
  }
  if (settings.threads == 0) settings.threads = cpu::default_thread_count();
  return settings;
}

using Attend = void (*)(const cpu::AttentionTask&);

Attend attend_function([[maybe_unused]] int vector_bytes) {
#ifdef __x86_64__
  if (vector_bytes == 64) return cpu::attend_avx512;
  if (vector_bytes == 32) return cpu::attend_avx2;
#endif
  return cpu::attend_baseline;
}

/// How many adjacent query heads share both their key head and their value head.
int head_group(const AttentionProblem& problem) {
  if (problem.heads() == 0) return 1;
  return static_cast<int>(
      std::gcd(problem.heads() / problem.k.dims[1], problem.heads() / problem.v.dims[1]));
}

/// Gives each thread at least a few microseconds of work, which is what calling on it costs.
int useful_threads(const AttentionProblem& problem, int threads) {
  constexpr double kProductsPerThread = 1 << 17;
  constexpr int64_t kRowOverheadInKeys = 16;
  const double products = static_cast<double>(problem.batch() * problem.heads()) *
                          static_cast<double>(problem.q_extent()) *
                          static_cast<double>(problem.kv_extent() + kRowOverheadInKeys) *
                          static_cast<double>(problem.qk_size() + problem.v_size());
  return static_cast<int>(std::clamp<double>(products / kProductsPerThread, 1, threads));
}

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
  CpuAttention(AttentionProblem problem, const Settings& settings)
      : problem_(std::move(problem)),
        attend_(attend_function(settings.vector_bytes)),
        group_(head_group(problem_)),
        threads_(useful_threads(problem_, settings.threads)),
        task_rows_(rows_per_task(problem_, group_, threads_)) {
    lay_out_scratch();
    cpu::reserve_threads(threads_);
  }

  [[nodiscard]] std::size_t workspace_bytes() const override {
    return table_bytes() + kWidestVectorBytes + threads_ * scratch_bytes_;
  }

  void run(const Execution& execution) const override {
    const attention::BatchLayout layout = batch_layout(problem_, execution);
    const int sequences = layout.sequence_count();
    const int64_t groups = problem_.heads() / group_;

    // Tasks are counted from the real lengths: a packed batch may be far smaller than its extents.
    auto* first_task = static_cast<int64_t*>(execution.workspace);
    first_task[0] = 0;
    for (int i = 0; i < sequences; ++i) {
      first_task[i + 1] = first_task[i] + groups * tasks_per_group(describe_sequence(layout, i));
    }
    void* aligned = static_cast<std::byte*>(execution.workspace) + table_bytes();
    std::size_t space = workspace_bytes() - table_bytes();
    auto* scratch = static_cast<std::byte*>(
        std::align(kWidestVectorBytes, threads_ * scratch_bytes_, aligned, space));

    cpu::parallel_for(first_task[sequences], threads_, [&](int64_t task, int worker) {
      const int64_t* first = std::upper_bound(first_task, first_task + sequences, task) - 1;
      const auto sequence = describe_sequence(layout, static_cast<int>(first - first_task));
      const int64_t tasks = tasks_per_group(sequence);
      // Last rows first: under a causal mask they take longest.
      const int64_t first_row = (tasks - 1 - (task - *first) % tasks) * task_rows_;
      attend_({.problem = problem_,
               .addresses = execution.addresses,
               .sequence = sequence,
               .first_head = static_cast<int>((task - *first) / tasks * group_),
               .group = group_,
               .first_row = first_row,
               .rows = static_cast<int>(
                   std::min<int64_t>(task_rows_, int64_t{sequence.rows()} * group_ - first_row)),
               .layout = scratch_,
               .scratch = scratch + worker * scratch_bytes_});
    });
  }

 private:
  [[nodiscard]] int64_t tasks_per_group(const attention::Sequence& sequence) const {
    return ceil_div<int64_t>(int64_t{sequence.rows()} * group_, task_rows_);
  }

  /// The first task of each sequence and of the two margins, then the total.
  [[nodiscard]] std::size_t table_bytes() const { return (problem_.batch() + 3) * sizeof(int64_t); }

  void lay_out_scratch() {
    const int element_bytes = problem_.q.type == DataType::kFloat64 ? 8 : 4;
    const int64_t lanes = kWidestVectorBytes / element_bytes;
    const int64_t panel = cpu::kWidestPanelBytes / element_bytes;
    const int64_t keys = std::min<int64_t>(cpu::kBlockKeys, problem_.kv_extent());
    int64_t used = 0;
    const auto take = [&used](int64_t elements) { return std::exchange(used, used + elements); };
    scratch_.q_stride = round_up(problem_.qk_size(), lanes);
    scratch_.output_stride = round_up(problem_.v_size(), lanes);
    scratch_.q = take(task_rows_ * scratch_.q_stride);
    scratch_.output = take(task_rows_ * scratch_.output_stride);
    scratch_.keys = take(round_up(keys, panel) * scratch_.q_stride);
    scratch_.values = take(keys * round_up(problem_.v_size(), panel));
    scratch_.staging = take(lanes * scratch_.q_stride);
    scratch_.scores = take(int64_t{cpu::kStripRows} * cpu::kBlockKeys);
    scratch_bytes_ = used * element_bytes;
  }

  AttentionProblem problem_;
  Attend attend_;
  int group_;
  int threads_;
  int task_rows_;
  cpu::AttentionScratch scratch_ = {};
  std::size_t scratch_bytes_ = 0;
};

std::optional<std::string> decline(const AttentionProblem& /*problem*/, Device device) {
  if (device.kind == Device::Kind::kCpu) return std::nullopt;
  return "the tensors are in GPU memory; it needs them in host memory";
}

std::unique_ptr<Executable> build(const AttentionProblem& problem, Device /*device*/,
                                  const Knobs& knobs) {
  return std::make_unique<CpuAttention>(problem, read_knobs(knobs));
}

}  // namespace

const AttentionEngine kCpuAttention = {.name = "cpu", .decline = decline, .build = build};

}  // namespace treadle::engines
