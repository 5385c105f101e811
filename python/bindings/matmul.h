#pragma once

#include <nanobind/nanobind.h>

namespace treadle::python {

void bind_matmul(nanobind::module_& module);

}  // namespace treadle::python
