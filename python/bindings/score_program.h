// Adds a score function that python/treadle/_score_symbol.py traced to a graph.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string_view>

#include "plan_cache.h"
#include "treadle/graph.h"

namespace treadle::python {

/// `extents` are those of the scores. Sets the tensor of each of the program's `arrays`.
///
/// A program has a step on each line, and then the lines `result STEP` and perhaps `gradient STEP`:
///   score | score_gradient | position AXIS | constant TYPE VALUE | call NAME TYPE STEP...
///   array NUMBER AXES
/// AXES has the scores' axis for each dim of the array. A dash is no TYPE, or AXES to broadcast.
ScoreFunction add_score_function(Graph& graph, std::string_view program,
                                 const std::array<std::int64_t, 4>& extents, Arrays arrays,
                                 std::span<Tensor> tensors);

}  // namespace treadle::python
