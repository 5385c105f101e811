#include "framework.h"

#include <cstdint>
#include <string>
#include <utility>

#include "runtime/stand_in.h"
#include "treadle/error.h"

namespace treadle::python {
namespace {

const dlpack::ExchangeApi* exchange_api(nb::handle capsule) {
  constexpr const char* kName = "dlpack_exchange_api";
  if (PyCapsule_IsValid(capsule.ptr(), kName) == 0) return nullptr;
  const auto* api =
      static_cast<const dlpack::ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), kName));
  while (api != nullptr && api->version.major != dlpack::kMajorVersion) api = api->previous;
  return api != nullptr && api->view != nullptr ? api : nullptr;
}

[[noreturn]] void refuse_export(const char* name, const nb::python_error& error) {
  // PyTorch appends a C++ backtrace to the first line.
  const std::string reason = nb::str(error.value()).c_str();
  throw InvalidArgument(std::string(name) +
                        " cannot be read through DLPack: " + reason.substr(0, reason.find('\n')));
}

dlpack::View view_of(const dlpack::ExchangeApi& api, nb::handle array, const char* name) {
  dlpack::View view;
  if (api.view(array.ptr(), &view) != 0) refuse_export(name, nb::python_error());
  return view;
}

nb::object export_capsule(const Framework& framework, nb::handle array, const char* name,
                          void* stream) {
  if (!nb::hasattr(array, "__dlpack__") || !nb::hasattr(array, "__dlpack_device__")) {
    throw InvalidArgument(std::string(name) + " is a " + nb::inst_name(array).c_str() +
                          ", but must be a PyTorch tensor or a DLPack array");
  }
  try {
    return framework.adapter.attr("export")(array, reinterpret_cast<std::uintptr_t>(stream));
  } catch (const nb::python_error& error) {
    if (error.matches(PyExc_BufferError)) refuse_export(name, error);
    throw;
  }
}

}  // namespace

Framework framework_of(nb::handle array) {
  // The GIL guards both. The reference keeps another type from taking this one's address.
  static nb::handle last_type;
  static Framework last;
  if (array.type().is(last_type)) return last;

  const nb::object adapter =
      nb::module_::import_("treadle._frameworks").attr("framework_of")(array.type());
  const Framework found = {.adapter = adapter,
                           .exchange = exchange_api(adapter.attr("exchange_api")),
                           .is_torch = nb::cast<bool>(adapter.attr("is_torch")),
                           .allocates = nb::cast<bool>(adapter.attr("allocates")),
                           .immutable = nb::cast<bool>(adapter.attr("immutable"))};
  last = found;
  std::exchange(last_type, array.type().inc_ref()).dec_ref();
  return found;
}

void* current_stream(const Framework& framework, nb::handle array) {
  return PyLong_AsVoidPtr(nb::int_(framework.adapter.attr("current_stream")(array)).ptr());
}

void* current_stream(const dlpack::ExchangeApi& api, Device device) {
  void* stream = nullptr;
  if (device.kind == Device::Kind::kCuda && !runtime::has_stand_in() &&
      api.current_stream(nb::device::cuda::value, device.index, &stream) != 0) {
    throw nb::python_error();
  }
  return stream;
}

Array read_array(const Framework& framework, nb::handle array, const char* name, void* stream,
                 bool is_current) {
  if (framework.exchange != nullptr && is_current) {
    return array_from_view(array, name, view_of(*framework.exchange, array, name));
  }
  Array result = array_from_capsule(array, name, export_capsule(framework, array, name, stream));
  result.writable = result.writable && !framework.immutable;
  return result;
}

}  // namespace treadle::python
