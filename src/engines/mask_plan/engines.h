#pragma once

#include <span>

#include "attention/mask_plan.h"
#include "engines/engine.h"

namespace treadle::graph {
struct MaskProblem;
}

namespace treadle::engines {

std::span<const Engine<graph::MaskProblem>* const> engines_for(const graph::MaskProblem& problem);

attention::MaskForm mask_form(const graph::MaskOperands& plan);

/// The plan of `problem` with this execution's addresses; blank if there is none.
attention::PlannedMask planned_mask(const graph::AttentionProblem& problem,
                                    const Execution& execution, bool by_keys = false);

}  // namespace treadle::engines
