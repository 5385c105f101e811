#include <array>

#include "engines/routing/engines.h"

namespace treadle::engines {

std::span<const Engine<graph::TopKProblem>* const> engines_for(
    const graph::TopKProblem& /*problem*/) {
  static constexpr std::array kEngines = {&kCudaTopK, &kCpuTopK};
  return kEngines;
}

std::span<const Engine<graph::SortProblem>* const> engines_for(
    const graph::SortProblem& /*problem*/) {
  static constexpr std::array kEngines = {&kCudaSort, &kCpuSort};
  return kEngines;
}

std::span<const Engine<graph::CombineProblem>* const> engines_for(
    const graph::CombineProblem& /*problem*/) {
  static constexpr std::array kEngines = {&kCudaCombine, &kCpuCombine};
  return kEngines;
}

std::span<const Engine<graph::GroupedReduceProblem>* const> engines_for(
    const graph::GroupedReduceProblem& /*problem*/) {
  static constexpr std::array kEngines = {&kCudaGroupedReduce, &kCpuGroupedReduce};
  return kEngines;
}

}  // namespace treadle::engines
