#include <array>

#include "engines/rowwise/engines.h"

namespace treadle::engines {

std::span<const AppendEngine* const> engines_for(const graph::AppendProblem& /*problem*/) {
  static constexpr std::array kEngines = {&kCudaAppend, &kCpuAppend};
  return kEngines;
}

std::span<const MergeEngine* const> engines_for(const graph::MergeProblem& /*problem*/) {
  static constexpr std::array kEngines = {&kCudaMerge, &kCpuMerge};
  return kEngines;
}

}  // namespace treadle::engines
