#include "owned_array.h"

#include <nanobind/ndarray.h>

#include <cstddef>
#include <memory>
#include <new>
#include <vector>

#include "runtime/memory.h"
#include "runtime/stand_in.h"

namespace treadle::python {
namespace {

// JAX copies host memory that is aligned to less.
constexpr std::align_val_t kHostAlignment{64};

std::shared_ptr<void> allocate(Device device, std::size_t bytes) {
  if (device.kind == Device::Kind::kCuda) return runtime::allocate(device.index, bytes);
  return {::operator new(bytes, kHostAlignment),
          [](void* data) { ::operator delete(data, kHostAlignment); }};
}

}  // namespace

nb::object new_owned_array(Device device, DataType type, const Shape& dims, const Shape& strides) {
  if (runtime::has_stand_in()) device = Device::cpu();
  using Memory = std::shared_ptr<void>;
  const Memory memory = allocate(device, std::max<std::size_t>(dims.product(), 1) * size_of(type));
  const nb::capsule owner(new Memory(memory),
                          [](void* held) noexcept { delete static_cast<Memory*>(held); });
  const std::vector<std::size_t> shape(dims.begin(), dims.end());
  const int device_type =
      device.kind == Device::Kind::kCuda ? nb::device::cuda::value : nb::device::cpu::value;
  return nb::cast(nb::ndarray<nb::array_api>(memory.get(), shape.size(), shape.data(), owner,
                                             strides.begin(), dlpack_type(type), device_type,
                                             device.index));
}

}  // namespace treadle::python
