#pragma once

#include <nanobind/nanobind.h>

namespace treadle::python {

/// Adds `append_kv` and `merge_attention`.
void bind_rowwise(nanobind::module_& module);

}  // namespace treadle::python
