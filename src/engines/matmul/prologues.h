// The pointwise work that makes a matmul's operands: as a stage before, or by their coordinates.
#pragma once

#include <optional>
#include <vector>

#include "engines/matmul/stages.h"

namespace treadle::engines {

/// Moves each operand that has a prologue to a temporary, and returns the regions that fill those.
/// It comes before anything that reads or copies an operand.
std::vector<codegen::Region> peel_prologues(graph::MatmulProblem& problem, MatmulStages& stages);

/// The prologue as a region that has the dims of `view`, which is some of the prologue's result.
/// Nothing if strides cannot express what it then reads.
std::optional<codegen::Region> prologue_over(const codegen::Region& prologue,
                                             const codegen::Access& view);

}  // namespace treadle::engines
