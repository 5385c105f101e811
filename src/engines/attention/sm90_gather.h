// The forward kernel's way to a KV cache that TMA cannot read: the steps in which it finds rows,
// and the dense copy that spares it the search.
#pragma once

#include <optional>
#include <string>

#include "attention/forward_parameters.h"
#include "engines/engine.h"
#include "engines/row_window_map.h"
#include "runtime/kernel.h"

namespace treadle::engines::sm90 {

/// Why the kernel cannot gather this cache's rows.
std::optional<std::string> decline_gather(const graph::AttentionProblem& problem);
attention::RowSteps row_steps(const graph::SequenceOperand& cache);

runtime::KernelRequest dense_copy_kernel(const attention::ForwardConfig& config);

/// The host's side of attention/dense_copy.h.
class DenseCopier {
 public:
  /// Nothing if no sequence can gain. Applies and removes the knobs `copy_readers` and `copy_rows`.
  static std::optional<DenseCopier> plan(const graph::AttentionProblem& problem,
                                         const attention::ForwardConfig& config, int sm_count,
                                         Knobs& knobs);

  [[nodiscard]] std::size_t bytes() const { return table_bytes_ + k_bytes_ + v_bytes_; }
  /// For `Executable::details`.
  [[nodiscard]] std::string details() const;

  /// Launches `kernel` after the table's, and points `forward` at the copy, which goes to `space`.
  void run(const runtime::Kernel& kernel, const attention::BatchLayout& layout, char* space,
           attention::ForwardParameters& forward, void* stream) const;

 private:
  DenseCopier(const graph::AttentionProblem& problem, int key_block, int rows, int least_readers,
              int sm_count);

  attention::DenseCopyParameters parameters_ = {};
  std::size_t table_bytes_, k_bytes_, v_bytes_;
  RowWindowMap k_map_, v_map_;
  unsigned blocks_;
};

}  // namespace treadle::engines::sm90
