// A problem's operands, as kernels and the CPU engine address them.
#pragma once

#include <algorithm>

#include "engines/attention/batch_layout.h"
#include "engines/selection/engines.h"
#include "selection/sequences.h"

namespace treadle::engines {

inline selection::Strided strided(const graph::SelectionProblem& problem,
                                  graph::Selection::Role role, const Execution& execution) {
  if (!problem.has(role)) return {};
  selection::Strided tensor = {execution.addresses[problem[role].id], {}};
  std::ranges::copy(problem[role].strides, tensor.strides);
  return tensor;
}

/// Without their arrays, which is enough to count runs.
inline selection::Sequences sequences_of(const graph::SelectionProblem& problem) {
  selection::Sequences sequences = {};
  sequences.count = problem.has(graph::Selection::kQOffsets) ? problem.sequences : -1;
  sequences.queries = problem.queries;
  sequences.keys = problem.keys;
  sequences.most_keys = problem.most_keys;
  sequences.ratio = problem.causal ? static_cast<int>(problem.ratio) : 0;
  return sequences;
}

inline selection::Sequences sequences_of(const graph::SelectionProblem& problem,
                                         const Execution& execution) {
  using enum graph::Selection::Role;
  const auto array = [&](graph::Selection::Role role) {
    return problem.has(role) ? index_array(problem[role], execution) : selection::IndexArray{};
  };
  selection::Sequences sequences = sequences_of(problem);
  sequences.q_offsets = array(kQOffsets);
  sequences.kv_offsets = array(kKvOffsets);
  sequences.kv_lengths = array(kKvLengths);
  sequences.positions = array(kPositions);
  return sequences;
}

}  // namespace treadle::engines
