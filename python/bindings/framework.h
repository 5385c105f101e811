// The library an array comes from. What differs between libraries is in treadle/_frameworks.py.
#pragma once

#include <nanobind/nanobind.h>

#include "array.h"
#include "dlpack.h"

namespace treadle::python {

struct Framework {
  /// A `treadle._frameworks.Framework`, which lives as long as the process.
  nb::handle adapter;
  /// Reads an array without a call into Python. Null if the library has none.
  const dlpack::ExchangeApi* exchange = nullptr;
  bool is_torch = false;
  bool allocates = false;
  bool immutable = false;
};

Framework framework_of(nb::handle array);

/// The stream on which the library now queues work for the array's device; null if unknown.
void* current_stream(const Framework& framework, nb::handle array);
/// The same without a call into Python.
void* current_stream(const dlpack::ExchangeApi& api, Device device);

/// Views an array and makes it ready on `stream`. `is_current` says that this is the library's
/// current stream, so that nothing needs ordering.
Array read_array(const Framework& framework, nb::handle array, const char* name, void* stream,
                 bool is_current);

}  // namespace treadle::python
