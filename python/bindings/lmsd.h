#pragma once

#include <nanobind/nanobind.h>

namespace treadle::python {

/// Adds `lmsd` and `lmsd_backward`.
void bind_lmsd(nanobind::module_& module);

}  // namespace treadle::python
