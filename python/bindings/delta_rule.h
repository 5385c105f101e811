#pragma once

#include <nanobind/nanobind.h>

namespace treadle::python {

/// Adds `delta_rule` and `delta_rule_backward`.
void bind_delta_rule(nanobind::module_& module);

}  // namespace treadle::python
