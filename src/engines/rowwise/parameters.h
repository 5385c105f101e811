// A problem's layout with one execution's addresses filled in. The GPU's fields are left at 0.
#pragma once

#include "engines/engine.h"
#include "rowwise/append.h"
#include "rowwise/merge.h"

namespace treadle::engines {

rowwise::RowNumbers row_numbers(const graph::SequenceOperand& tensor);

rowwise::AppendParameters parameters_of(const graph::AppendProblem& problem,
                                        const Execution& execution);
rowwise::MergeParameters parameters_of(const graph::MergeProblem& problem,
                                       const Execution& execution);

}  // namespace treadle::engines
