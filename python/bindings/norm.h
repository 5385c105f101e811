#pragma once

#include <nanobind/nanobind.h>

namespace treadle::python {

/// Adds `norm` and `norm_backward`.
void bind_norm(nanobind::module_& module);

}  // namespace treadle::python
