#include <array>

#include "engines/rowwise/engines.h"

namespace treadle::engines {

std::span<const AppendEngine* const> engines_for(const graph::AppendProblem& /*problem*/) {
  static constexpr std::array kEngines = {&kCpuAppend};
  return kEngines;
}

std::span<const MergeEngine* const> engines_for(const graph::MergeProblem& /*problem*/) {
  static constexpr std::array kEngines = {&kCpuMerge};
  return kEngines;
}

}  // namespace treadle::engines
