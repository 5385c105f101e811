#pragma once

#include <nanobind/nanobind.h>

namespace treadle::python {

void bind_xla(nanobind::module_& module);

}  // namespace treadle::python
