#pragma once

#include "engines/engine.h"
#include "graph/quantization_node.h"

namespace treadle::engines {

using QuantizeEngine = Engine<graph::QuantizeProblem>;
using DequantizeEngine = Engine<graph::DequantizeProblem>;

extern const QuantizeEngine kCudaQuantize, kCpuQuantize;
extern const DequantizeEngine kCudaDequantize, kCpuDequantize;

std::span<const QuantizeEngine* const> engines_for(const graph::QuantizeProblem& problem);
std::span<const DequantizeEngine* const> engines_for(const graph::DequantizeProblem& problem);

}  // namespace treadle::engines
