#pragma once

#include <nanobind/nanobind.h>

namespace treadle::python {

/// Adds `top_k`, `gated_sum` and `selection`.
void bind_selection(nanobind::module_& module);

}  // namespace treadle::python
