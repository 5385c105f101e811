#pragma once

#include "attention/backward_sequence.h"
#include "attention/cache_rows.h"
#include "attention/dropout.h"
#include "attention/sequence.h"
#include "attention/tensor_rows.h"
#include "engines/engine.h"

namespace treadle::engines {

attention::RowLayout ragged_rows(const graph::RaggedOperand& ragged, std::int64_t row_stride,
                                 const Execution& execution);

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
