// The sums of dBias on a GPU: how they lie, and the kernel that clears and rounds them.
#pragma once

#include "attention/backward_parameters.h"
#include "engines/engine.h"
#include "graph/attention.h"
#include "runtime/kernel.h"

namespace treadle::engines::sm90 {

/// Whether dBias has an element for each score, and so may be written with no sums.
bool has_direct_bias_gradient(const graph::AttentionBackwardProblem& problem);

class BiasGradient {
 public:
  /// None if the problem asks for none.
  static std::optional<BiasGradient> of(const graph::AttentionBackwardProblem& problem,
                                        bool may_be_direct);

  [[nodiscard]] bool is_in_fixed_point() const {
    return sums_.mode == attention::BiasSums::Mode::kFixedPoint;
  }
  [[nodiscard]] std::size_t workspace_bytes() const;
  /// `workspace` is aligned to 16 bytes.
  [[nodiscard]] attention::BiasSums sums(const Execution& execution, void* workspace) const;

  /// Before and after the passes.
  void clear(const runtime::Kernel& kernel, const Execution& execution, void* workspace) const;
  void round(const runtime::Kernel& kernel, const Execution& execution, void* workspace) const;

 private:
  BiasGradient(const graph::AttentionBackwardProblem& problem, graph::Operand gradient,
               bool is_direct);

  [[nodiscard]] bool is_direct() const { return sums_.mode == attention::BiasSums::Mode::kDirect; }
  [[nodiscard]] std::int64_t count() const;
  void launch(const runtime::Kernel& kernel, const Execution& execution, void* workspace,
              bool writes_gradient) const;

  graph::Operand gradient_;
  attention::BiasSums sums_ = {};
  /// Whether the passes leave some scores out.
  bool has_gaps_;
};

}  // namespace treadle::engines::sm90
