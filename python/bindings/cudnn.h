#pragma once

#include <nanobind/nanobind.h>

namespace treadle::python {

void bind_cudnn(nanobind::module_& core);

}  // namespace treadle::python
