// What the GPU engines of sparse attention share on the host.
#pragma once

#include "attention_sparse/sm80_parameters.h"
#include "engines/attention/sm90_common.h"
#include "engines/integers.h"
#include "graph/sparse_attention_node.h"

namespace treadle::engines {

inline attention::sparse_backward::Rows sparse_rows(const graph::Operand& tensor,
                                                    const Execution& execution) {
  return {static_cast<tile::u16*>(execution.addresses[tensor.id]), tensor.strides[0],
          tensor.strides[1]};
}

inline attention::sparse_backward::Selection sparse_selection(
    const graph::SparseAttentionProblem& problem, std::int64_t first_token, std::int64_t tokens,
    const Execution& execution) {
  return {.indices = static_cast<const int*>(execution.addresses[problem.indices.id]),
          .token_stride = problem.indices.strides[0],
          .slot_stride = problem.indices.strides[1],
          .lengths = bind_integers(problem.lengths, execution),
          .kv = sparse_rows(problem.kv, execution),
          .first_token = static_cast<int>(first_token),
          .tokens = static_cast<int>(tokens),
          .slots = static_cast<int>(problem.slots()),
          .keys = static_cast<int>(problem.keys())};
}

inline attention::HeadValues sparse_sinks(const graph::SparseAttentionProblem& problem,
                                          const Execution& execution) {
  const auto& sinks = problem.sinks;
  if (!sinks) return {};
  return {execution.addresses[sinks->id], 0, sinks->strides[0], sm90::scalar_of(sinks->type)};
}

/// What both engines ask of a forward pass, beyond the device.
std::optional<std::string> decline_sparse_forward(const graph::SparseAttentionProblem& problem);

}  // namespace treadle::engines
