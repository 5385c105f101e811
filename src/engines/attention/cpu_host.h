// What the host sides of CPU attention's two passes share.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "engines/attention/cpu_task.h"
#include "engines/cpu/thread_pool.h"
#include "engines/engine.h"

namespace treadle::engines::cpu {

template <class Problem>
std::optional<std::string> decline(const Problem& /*problem*/, Device device) {
  if (device.kind == Device::Kind::kCpu) return std::nullopt;
  return "the tensors are in GPU memory; it needs them in host memory";
}

template <class Problem>
std::optional<std::string> decline_attention(const Problem& problem, Device device) {
  if (auto reason = decline(problem, device)) return reason;
  if (size_of(graph::forward_of(problem).q.type) > 1) return std::nullopt;
  return "q is FP8; it must have 16 bits or more";
}

struct Settings {
  int threads;
  const AttentionKernels* kernels;
  const BatchKernels* batches;
};

/// Throws InvalidArgument for a knob that is unknown or out of range.
Settings choose_settings(const graph::AttentionProblem& problem, const Knobs& knobs);

/// How many adjacent query heads share their head of K, of V and of the mask plan.
int head_group(const graph::AttentionProblem& problem);

AttentionCall attention_call(const graph::AttentionProblem& problem, const Execution& execution,
                             std::span<const PlacedEvaluator> score_function);

/// Threads, each with scratch memory of its own in the workspace. Sizes count scores' elements.
class Workers {
 public:
  Workers(const graph::AttentionProblem& problem, int threads);

  /// Rounded up to suit every instruction set.
  [[nodiscard]] std::int64_t whole_vectors(std::int64_t elements) const;
  [[nodiscard]] std::int64_t whole_panels(std::int64_t elements) const;

  /// Adds a buffer of whole vectors to each thread's scratch memory, and returns its offset.
  std::int64_t take(std::int64_t elements);

  /// The `AttentionCall::score_function` of a pass, with memory taken for it.
  std::vector<PlacedEvaluator> place_score_function(const graph::AttentionProblem& problem,
                                                    const Settings& settings, bool with_gradient);

  /// Sets the size of one more buffer, which all threads share.
  void share(std::int64_t elements) { shared_elements_ = elements; }
  [[nodiscard]] std::byte* shared(void* workspace, std::int64_t element) const;

  [[nodiscard]] std::size_t workspace_bytes() const;

  /// Calls `body(task, scratch)` for each task below `tasks`.
  template <class Body>
  void run(void* workspace, std::int64_t tasks, const Body& body) const {
    parallel_for(tasks, threads_,
                 [&](std::int64_t task, int worker) { body(task, scratch(workspace, worker)); });
  }

  /// Calls `body(sequence, task, scratch)` for each task below `count(sequence)`. Tasks are counted
  /// from the real lengths, since a packed batch may be far smaller than its extents.
  template <class Count, class Body>
  void run_by_sequence(void* workspace, int sequences, const Count& count, const Body& body) const {
    auto* first_task = static_cast<std::int64_t*>(workspace);
    first_task[0] = 0;
    for (int i = 0; i < sequences; ++i) first_task[i + 1] = first_task[i] + count(i);
    run(workspace, first_task[sequences], [&](std::int64_t task, std::byte* scratch) {
      const std::int64_t* first = std::upper_bound(first_task, first_task + sequences, task) - 1;
      body(static_cast<int>(first - first_task), task - *first, scratch);
    });
  }

 private:
  [[nodiscard]] std::byte* scratch(void* workspace, int worker) const;

  int threads_;
  int element_bytes_;
  /// The first task of each sequence and of the two margins, then the total.
  std::size_t table_bytes_;
  std::int64_t elements_ = 0;
  std::int64_t shared_elements_ = 0;
};

}  // namespace treadle::engines::cpu
