// What the steps of the engines sm90 and sm80 share on the host.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "engines/selection/engines.h"
#include "engines/selection/operands.h"
#include "runtime/kernel.h"
#include "selection/parameters.h"

namespace treadle::engines::sm90_selection {

using Requests = std::vector<runtime::KernelRequest>;

/// A problem, and the engine and GPU that are to serve it.
struct Problem : graph::SelectionProblem {
  SelectionTarget target;
};

/// `file` is in kernels/selection.
runtime::KernelRequest request_for(const std::string& name, const std::string& file,
                                   const std::string& parameter_type, const std::string& body,
                                   int threads = selection::kPlainThreads, int blocks_on_sm = 1,
                                   int shared_bytes = 0);
runtime::KernelRequest clear_request();
runtime::KernelRequest finish_request(DataType type, int size, bool is_fixed_point);

/// Whole batch entries, or runs of one's queries, with at most `most_rows` queries in each.
std::vector<selection::Chunk> chunks_of(const Problem& problem, std::int64_t most_rows);

inline std::int64_t rows_in(const selection::Chunk& chunk) {
  return std::int64_t{chunk.batches} * (chunk.end - chunk.begin);
}

class Step : public Executable {
 public:
  [[nodiscard]] std::size_t workspace_bytes() const final { return workspace_bytes_; }
  [[nodiscard]] int alignment(const graph::Operand& operand) const final;

 protected:
  Step(Problem problem, const Requests& requests, int device);

  [[nodiscard]] const Problem& problem() const { return problem_; }
  [[nodiscard]] selection::Chunk whole_batch() const {
    return {0, problem_.batch, 0, problem_.queries};
  }
  [[nodiscard]] selection::Operands operands(const Execution& execution) const;

  /// Returns the offset of so many more bytes of workspace.
  std::size_t reserve(std::int64_t bytes);
  template <class T>
  static T* placed(const Execution& execution, std::size_t offset) {
    return reinterpret_cast<T*>(static_cast<std::byte*>(execution.workspace) + offset);
  }

  /// `kernel` is a place among the requests.
  void launch(int kernel, std::int64_t blocks, int threads, const void* parameters,
              const Execution& execution) const;
  void launch_threads(int kernel, std::int64_t count, const void* parameters,
                      const Execution& execution) const;
  void clear(int kernel, std::size_t begin, std::size_t end, const Execution& execution) const;

  [[nodiscard]] std::int64_t key_rows() const {
    return std::int64_t{problem_.batch} * problem_.keys * problem_.groups;
  }
  [[nodiscard]] selection::Sums sums_at(const Execution& execution, std::size_t offset) const;
  void finish(int kernel, const selection::Sums& sums, graph::Selection::Role result, double scale,
              const Execution& execution) const;

 private:
  Problem problem_;
  std::vector<const runtime::Kernel*> kernels_;
  std::size_t workspace_bytes_ = 0;
};

// In sm90_scores.cpp. Each takes its own knobs.
std::optional<std::string> decline_scores(const Problem& problem);
Requests score_requests(const Problem& problem);
std::unique_ptr<Executable> build_scores(const Problem& problem, int device, Knobs& knobs);

}  // namespace treadle::engines::sm90_selection
