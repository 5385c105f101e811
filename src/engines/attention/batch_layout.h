#pragma once

#include "attention/backward_sequence.h"
#include "attention/cache_rows.h"
#include "attention/dropout.h"
#include "attention/sequence.h"
#include "attention/tensor_rows.h"
#include "engines/engine.h"

namespace treadle::engines {

template <class T, class Operand>
T* address_of(const std::optional<Operand>& operand, const Execution& execution) {
  return operand ? static_cast<T*>(execution.addresses[operand->id]) : nullptr;
}

attention::IndexArray index_array(const graph::Operand& operand, const Execution& execution);
attention::RowLayout row_layout(const graph::SequenceOperand& operand, const Execution& execution);
attention::RowLayout ragged_rows(const graph::RaggedOperand& ragged, std::int64_t row_stride,
                                 const Execution& execution);

attention::RowLayout row_layout(const graph::SequenceOperand& operand, const Execution& execution);

/// The problem's layout with this execution's addresses filled in.
attention::BatchLayout batch_layout(const graph::AttentionProblem& problem,
                                    const Execution& execution);
attention::BackwardLayout backward_layout(const graph::AttentionBackwardProblem& problem,
                                          const Execution& execution);

attention::CacheRows cache_rows(const graph::SequenceOperand& cache, const Execution& execution);

attention::TermArrays term_arrays(const graph::AttentionProblem& problem,
                                  const Execution& execution);

attention::DropoutParameters dropout_parameters(const graph::DropoutOperands& dropout,
                                                const Execution& execution);

}  // namespace treadle::engines
