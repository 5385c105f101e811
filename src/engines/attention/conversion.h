// Runs the steps of a route that are not attention, on the CPU or on a GPU.
#pragma once

#include <memory>

#include "engines/attention/converted_route.h"
#include "engines/engine.h"
#include "runtime/kernel.h"

namespace treadle::engines {

/// These refer to the route and to the conversion, and take no workspace of their own.
std::unique_ptr<Executable> build_preparation(const Route& route, Device device);
std::unique_ptr<Executable> build_conversion(const Route& route, const Conversion& conversion,
                                             Device device);

runtime::KernelSource preparation_source(int capability);
runtime::KernelSource conversion_source(const attention::ConversionConfig& config, int capability);

}  // namespace treadle::engines
