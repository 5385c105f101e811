// Launches the memory-bound kernels before and after a backward pass's products.
#pragma once

#include <array>

#include "engines/attention/sm90_backward_config.h"
#include "engines/attention/sm90_backward_plan.h"
#include "engines/engine.h"

namespace treadle::engines::sm90 {

template <class T>
T* in_workspace(const Execution& execution, std::size_t offset) {
  return reinterpret_cast<T*>(static_cast<char*>(execution.workspace) + offset);
}

/// The `Executable::alignment` of a backward pass.
int alignment_of(const graph::AttentionBackwardProblem& problem, const graph::Operand& operand);

class BackwardRows {
 public:
  /// The problem and the plan must outlive it.
  BackwardRows(const graph::AttentionBackwardProblem& problem, const BackwardPlan& plan,
               const attention::ScoreConfig& score, const HelperTarget& target = {})
      : problem_(problem), plan_(plan), score_(score), target_(target) {}

  /// Loads its own kernels beside those `requested`, and returns the latter. What other lengths
  /// would need is loaded too, so that none of them compiles.
  std::vector<const runtime::Kernel*> load_with(std::vector<runtime::KernelRequest> requested,
                                                bool may_sum_queries, int device);

  /// Writes the tables, if lengths are on the device, and each query's statistics, if it has any.
  void prepare(const Execution& execution) const;
  void clear_bias_sums(const Execution& execution) const;
  /// Sums the parts of dQ, dK and dV, rounds the sums of dQ and dBias, and writes dSink, where
  /// there are such. `factor` is what a score function's gradients lack.
  void finish(const Execution& execution, float factor = 1) const;

  /// All of that, around the plan's passes. `launch_pass(parameters, by_keys)` adds where its held
  /// and streamed tensors lie.
  template <class Parameters, class LaunchPass>
  void run(const Execution& execution, const ScoreFunction& function,
           const LaunchPass& launch_pass) const {
    float factor = 1;
    const auto run_pass = [&](bool by_keys, bool is_beside, bool measures = false) {
      attention::WithFunction<Parameters> p = {};
      describe_pass(p, execution, by_keys, measures);
      p.is_beside = is_beside;
      factor = function.bind(p, execution);
      set_gradient_scale(p, factor);
      launch_pass(p, by_keys);
    };
    prepare(execution);
    clear_bias_sums(execution);
    run_pass(true, !score_.silu && plan_.by_queries.row_blocks > 0);
    if (plan_.bias && plan_.bias->is_in_fixed_point()) {
      run_pass(false, plan_.by_keys.blocks > 0, true);
      run_pass(false, false);
    } else if (!plan_.single_pass) {
      run_pass(false, plan_.by_keys.blocks > 0);
    }
    finish(execution, factor);
  }

  /// Held qk and v, then streamed qk and v.
  [[nodiscard]] std::array<const graph::SequenceOperand*, 4> tensors_of(bool by_keys) const;
  /// Whether a kernel may start before the one ahead of it ends.
  [[nodiscard]] bool overlaps() const { return target_.capability >= 90; }

  [[nodiscard]] attention::TileOrder<attention::PassSequence> order(const Execution& execution,
                                                                    bool by_keys) const;
  [[nodiscard]] attention::Statistics statistics(const Execution& execution) const;
  [[nodiscard]] attention::Gradient query_gradient(const Execution& execution) const;
  /// `part` is 0 for dK and 1 for dV.
  [[nodiscard]] attention::Gradient key_gradient(const Execution& execution, int part) const;
  [[nodiscard]] attention::QuerySums query_sums(const Execution& execution) const;
  [[nodiscard]] attention::BiasSums bias_sums(const Execution& execution) const;
  /// What dQ and dK lack. With SiLU the passes compute twice dS, of undivided weights.
  [[nodiscard]] float gradient_scale() const;

 private:
  [[nodiscard]] const graph::AttentionProblem& forward() const { return problem_.forward; }
  [[nodiscard]] float lse_scale() const;

  template <class Parameters>
  void launch(BackwardHelper which, const runtime::LaunchShape& shape, const Parameters& parameters,
              const Execution& execution) const {
    helper(which).launch(shape, &parameters, execution.stream);
  }

  /// `is_beside` says whether another such launch has gone ahead, and is set if this one does.
  template <class Parameters>
  void launch_after_passes(BackwardHelper which, unsigned blocks, Parameters parameters,
                           const Execution& execution, bool& is_beside) const {
    parameters.is_beside = is_beside;
    launch(which, row_shape(blocks), parameters, execution);
    is_beside |= blocks > 0;
  }

  [[nodiscard]] runtime::LaunchShape row_shape(unsigned blocks) const {
    return {.blocks = blocks, .threads = attention::kRowThreads, .overlaps_previous = overlaps()};
  }
  /// `items` is the most threads that a tile could keep busy, in each of `kinds` kinds of slice.
  [[nodiscard]] attention::RowTiles row_tiles(const Execution& execution, bool by_keys,
                                              std::int64_t items, int kinds = 1) const;
  [[nodiscard]] int tile_queries() const;
  [[nodiscard]] const runtime::Kernel& helper(BackwardHelper which) const {
    return *helpers_[static_cast<int>(which)];
  }

  [[nodiscard]] bool cuts(const Execution& execution, bool by_keys) const {
    return (by_keys ? plan_.by_keys : plan_.by_queries).cut && execution.spare != nullptr;
  }
  /// A pass's order and gradients, with its cuts if it has any.
  void describe_results(attention::TileOrder<attention::PassSequence>& tiles,
                        attention::Gradient& first, attention::Gradient& second,
                        const Execution& execution, bool by_keys) const;
  void describe_pass(attention::BackwardParameters& p, const Execution& execution, bool by_keys,
                     bool measures) const;
  void set_gradient_scale(attention::BackwardParameters& p, float factor) const;
  void write_statistics(const Execution& execution) const;
  void clear_query_sums(const Execution& execution) const;
  void round_query_sums(const Execution& execution, float factor, bool& is_beside) const;
  void sum_cut_tiles(const Execution& execution, bool by_keys, bool& is_beside) const;
  void sum_parts(const Execution& execution, bool& is_beside) const;
  void write_sink_gradient(const Execution& execution, bool& is_beside) const;

  const graph::AttentionBackwardProblem& problem_;
  const BackwardPlan& plan_;
  attention::ScoreConfig score_;
  HelperTarget target_;
  std::array<const runtime::Kernel*, 8> helpers_ = {};
};

}  // namespace treadle::engines::sm90
