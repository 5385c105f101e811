#pragma once

#include <nanobind/nanobind.h>

#include <optional>

#include "quantized.h"

namespace treadle::python {

/// The float type of 16 bits or more that the operands have, if they have one.
std::optional<DataType> wide_type(const MatrixArgument& left, const MatrixArgument& right);
/// Of a result whose type was not given. `bias` may be null.
DataType product_type(const MatrixArgument& left, const MatrixArgument& right, const Array* bias,
                      bool is_activated);
/// From a type's name.
DataType requested_type(nb::handle dtype);

void bind_matmul(nanobind::module_& module);

}  // namespace treadle::python
