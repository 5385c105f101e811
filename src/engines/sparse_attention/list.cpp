#include <array>

#include "engines/sparse_attention/engines.h"

namespace treadle::engines {

std::span<const SparseAttentionEngine* const> engines_for(
    const graph::SparseAttentionProblem& problem) {
  static constexpr std::array kForward = {&kSm90SparseForward, &kSm80SparseForward,
                                          &kCpuSparseAttention};
  static constexpr std::array kBackward = {&kSm90SparseBackward, &kSm80SparseBackward,
                                           &kCpuSparseAttention};
  if (problem.gradients) return kBackward;
  return kForward;
}

}  // namespace treadle::engines
