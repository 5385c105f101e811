// Peels block scales and a quantised output off a matmul, into stages of their own.
#pragma once

#include "engines/matmul/stages.h"

namespace treadle::engines {

/// These dequantise an operand that has scales into a temporary, and come before any other peel. On
/// a GPU it has the other operand's type if that has 16 bits or more, and is otherwise bfloat16.
/// `knobs` are the stage's.
void peel_a_scales(graph::MatmulProblem& problem, MatmulStages& stages, Device device,
                   const Knobs& knobs = {});
void peel_b_scales(graph::MatmulProblem& problem, MatmulStages& stages, Device device,
                   const Knobs& knobs = {});

/// Sends the output to a temporary, which a last stage quantises. It comes before any peel that
/// changes the epilogue.
void peel_quantized_output(graph::MatmulProblem& problem, MatmulStages& stages, Device device,
                           const Knobs& knobs = {});

/// All three.
void peel_quantization(graph::MatmulProblem& problem, MatmulStages& stages, Device device,
                       const Knobs& knobs = {});

/// What `peel_quantization` leaves on a GPU. It compiles nothing, so `decline` and `offer` use it.
graph::MatmulProblem without_quantization(graph::MatmulProblem problem);

}  // namespace treadle::engines
