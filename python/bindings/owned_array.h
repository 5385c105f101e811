#pragma once

#include <nanobind/nanobind.h>

#include "array.h"

namespace treadle::python {

/// An uninitialised DLPack array in Treadle's own memory, for libraries in which it cannot
/// allocate. `strides` are dense.
nb::object new_owned_array(Device device, DataType type, const Shape& dims, const Shape& strides);

}  // namespace treadle::python
