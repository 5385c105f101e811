// The block scales and the quantised results that the Hopper matmul kernel does itself.
#pragma once

#include "engines/engine.h"
#include "graph/matmul_node.h"
#include "matmul/parameters.h"

namespace treadle::engines::sm90 {

/// FP8 by FP8, where each stage of a line has one float32 scale.
bool applies_scales(const graph::MatmulProblem& problem);
matmul::Scales scales_of(const graph::BlockScales& given);

/// It takes whole rows of a tile, so few rows or a split depth do better without.
bool quantizes_result(const graph::MatmulProblem& problem);
matmul::Quantization form_of(const graph::QuantizedOutput& output);
matmul::QuantizedResult bind_result(const graph::QuantizedOutput& output,
                                    const Execution& execution);

}  // namespace treadle::engines::sm90
