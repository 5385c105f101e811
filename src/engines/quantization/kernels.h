#pragma once

#include "engines/quantization/calls.h"
#include "runtime/kernel.h"

namespace treadle::engines {

/// `capability` is 90 for compute capability 9.0.
runtime::KernelRequest kernel_for(const QuantizeCall& call, int capability);
runtime::KernelRequest kernel_for(const DequantizeCall& call, int capability);

/// As source text that `using namespace treadle::quantization` can read.
std::string text_of(const quantization::Recipe& recipe);

}  // namespace treadle::engines
