// Which weights and scales the narrow kernel reads, and how it reaches them.
#pragma once

#include <optional>
#include <string>

#include "engines/row_window_map.h"
#include "graph/matmul_node.h"
#include "matmul_narrow/parameters.h"

namespace treadle::engines {

/// Why the kernel cannot read B or its scales where they lie.
std::optional<std::string> decline_narrow_weights(const graph::MatmulProblem& problem);

/// The part of a configuration that follows from the operands. An A of fewer than 16 bits counts as
/// bfloat16.
narrow::Config narrow_formats(const graph::MatmulProblem& problem);

/// All but their addresses.
narrow::Activations activations_of(const graph::MatmulProblem& problem);
narrow::ScaleLines scale_lines_of(const graph::MatmulProblem& problem);

narrow::WeightLines weight_lines_of(const graph::MatmulProblem& problem);
RowWindowMap weight_map_of(const graph::MatmulProblem& problem, int box_lines);
RowWindowMap row_map_of(const graph::MatmulProblem& problem, int box_rows);

}  // namespace treadle::engines
