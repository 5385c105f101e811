#pragma once

#include <nanobind/nanobind.h>

namespace treadle::python {

/// Adds `causal_conv`, which runs every form in both directions.
void bind_causal_conv(nanobind::module_& module);

}  // namespace treadle::python
