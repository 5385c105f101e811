#include "cudnn_buffers.h"

#include <nanobind/stl/vector.h>

#include <string>

#include "dlpack.h"
#include "framework.h"

namespace treadle::python {
namespace {

using cudnn::Memory;

/// `view` is valid while `capsule` lives.
struct Export {
  dlpack::View view;
  nb::object capsule;
};

/// Unlike `read_array`, it takes any element type and orders nothing between streams.
Export export_of(nb::handle array) {
  Export result;
  const Framework framework = framework_of(array);
  if (framework.exchange != nullptr) {
    if (framework.exchange->view(array.ptr(), &result.view) != 0) throw nb::python_error();
    return result;
  }
  if (!nb::hasattr(array, "__dlpack__")) {
    throw InvalidArgument(std::string("a buffer is a ") + nb::inst_name(array).c_str() +
                          ", but must be a PyTorch tensor, a DLPack array or an address");
  }
  result.capsule = (framework.is_torch ? array.attr("detach")() : array).attr("__dlpack__")();
  void* held = PyCapsule_GetPointer(result.capsule.ptr(), "dltensor");
  if (held == nullptr) throw nb::python_error();
  result.view = static_cast<dlpack::LegacyExport*>(held)->view;
  return result;
}

/// Pinned and managed memory can be read from both sides.
Memory memory_of(const dlpack::View& view) {
  if (view.device.device_type == nb::device::cpu::value) return Memory::kHost;
  return view.device.device_type == nb::device::cuda::value ? Memory::kDevice : Memory::kAny;
}

}  // namespace

Extent extent_of(nb::handle buffer) {
  if (buffer.is_none()) return {nullptr, 0};
  if (PyLong_Check(buffer.ptr())) {
    void* address = PyLong_AsVoidPtr(buffer.ptr());
    if (PyErr_Occurred() != nullptr) throw nb::python_error();
    return {address};
  }
  if (framework_of(buffer).exchange == nullptr && !nb::hasattr(buffer, "__dlpack__") &&
      nb::hasattr(buffer, "data_ptr")) {
    return {reinterpret_cast<void*>(nb::cast<std::uintptr_t>(buffer.attr("data_ptr")()))};
  }
  const Export exported = export_of(buffer);
  const dlpack::View& view = exported.view;
  std::size_t bits = std::size_t{view.dtype.bits} * view.dtype.lanes;
  for (int axis = 0; axis < view.ndim; ++axis) bits *= view.shape[axis];
  return {static_cast<char*>(view.data) + view.byte_offset, bits / 8,
          bits == 0 ? Memory::kAny : memory_of(view)};
}

std::vector<cudnn::Buffer> buffers_of(const nb::dict& pack) {
  std::vector<cudnn::Buffer> buffers;
  buffers.reserve(pack.size());
  for (const auto [key, value] : pack) {
    if (key.is_none() || value.is_none()) continue;
    std::int64_t uid = 0;
    if (const cudnn::SharedTensor* tensor = nullptr;
        !PyLong_Check(key.ptr()) && nb::try_cast(key, tensor, false)) {
      if (!tensor->uid) continue;
      uid = *tensor->uid;
    } else if (!nb::try_cast(key, uid)) {
      throw InvalidArgument(std::string("a key of the variant pack is ") + nb::repr(key).c_str() +
                            ", but must be a graph tensor or a uid");
    }
    const Extent extent = extent_of(value);
    buffers.push_back({uid, extent.data, extent.memory});
  }
  return buffers;
}

nb::tuple describe_array(nb::handle array) {
  const Export exported = export_of(array);
  const dlpack::View& view = exported.view;
  const auto list = [&view](const std::int64_t* values) {
    return nb::cast(cudnn::Dims(values, values + view.ndim));
  };
  return nb::make_tuple(list(view.shape), view.strides != nullptr ? list(view.strides) : nb::none(),
                        view.dtype.code, view.dtype.bits, memory_of(view) == Memory::kHost);
}

}  // namespace treadle::python
