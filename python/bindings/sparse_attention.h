#pragma once

#include <nanobind/nanobind.h>

namespace treadle::python {

void bind_sparse_attention(nanobind::module_& module);

}  // namespace treadle::python
