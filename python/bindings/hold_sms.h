#pragma once

#include <nanobind/nanobind.h>

namespace treadle::python {

void bind_hold_sms(nanobind::module_& module);

}  // namespace treadle::python
