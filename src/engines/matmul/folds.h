// An epilogue's reductions, finished after the kernel.
#pragma once

#include <optional>

#include "engines/matmul/stages.h"

namespace treadle::engines {

/// The rows and columns of the result whose values a kernel folds into one total.
struct Strip {
  std::int64_t rows = 1, columns = 1;
};

/// Makes each reduction of the epilogue write a float32 total for each strip to a temporary, and
/// returns the region that joins those. With strips of one element, the epilogue has no fold left.
std::optional<codegen::Region> peel_folds(graph::MatmulProblem& problem, MatmulStages& stages,
                                          Strip strip = {});

}  // namespace treadle::engines
