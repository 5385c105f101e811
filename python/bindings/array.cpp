#include "array.h"

#include <cstddef>
#include <functional>
#include <numeric>
#include <utility>

#include "runtime/stand_in.h"
#include "treadle/error.h"

namespace treadle::python {
namespace {

using Code = nb::dlpack::dtype_code;

constexpr std::array kDataTypes = {
    DataType::kBFloat16,   DataType::kFloat16, DataType::kFloat32, DataType::kFloat64,
    DataType::kInt32,      DataType::kInt64,   DataType::kBool,    DataType::kFloat8E4M3,
    DataType::kFloat8E5M2, DataType::kInt8,    DataType::kUInt8,   DataType::kFloat8E8M0,
    DataType::kFloat4E2M1};

Code code_of(DataType type) {
  switch (type) {
    case DataType::kBFloat16:
      return Code::Bfloat;
    case DataType::kInt8:
    case DataType::kInt32:
    case DataType::kInt64:
      return Code::Int;
    case DataType::kUInt8:
      return Code::UInt;
    case DataType::kFloat8E4M3:
      return static_cast<Code>(dlpack::kFloat8E4M3);
    case DataType::kFloat8E5M2:
      return static_cast<Code>(dlpack::kFloat8E5M2);
    case DataType::kFloat8E8M0:
      return static_cast<Code>(dlpack::kFloat8E8M0);
    case DataType::kFloat4E2M1:
      return static_cast<Code>(dlpack::kFloat4E2M1);
    case DataType::kBool:
      return Code::Bool;
    default:
      return Code::Float;
  }
}

std::string type_text(nb::dlpack::dtype type) {
  const std::string bits = std::to_string(type.bits);
  switch (static_cast<Code>(type.code)) {
    case Code::Int:
      return "int" + bits;
    case Code::UInt:
      return "uint" + bits;
    case Code::Complex:
      return "complex" + bits;
    default:
      return "float" + bits;
  }
}

DataType data_type(nb::dlpack::dtype given, const char* name) {
  for (const DataType type : kDataTypes) {
    if (dlpack_type(type) == given) return type;
  }
  const std::string message =
      std::string(name) + " has type " + type_text(given) +
      "; Treadle reads float16, bfloat16, float32, float64, float8_e4m3fn, "
      "float8_e5m2, float8_e8m0fnu, float4_e2m1fn_x2, int8, uint8, int32, int64 and bool";
  if (static_cast<Code>(given.code) > Code::Bool) throw Unsupported(message);
  throw InvalidArgument(message);
}

Device device_of(nb::dlpack::device device, const char* name) {
  switch (device.device_type) {
    case nb::device::cpu::value:
    case nb::device::cuda_host::value:
      return runtime::has_stand_in() ? Device::cuda() : Device::cpu();
    case nb::device::cuda::value:
    case nb::device::cuda_managed::value:
      if (runtime::has_stand_in()) {
        throw Unsupported(std::string(name) +
                          " is on a GPU, but `treadle cache warm` takes arrays on the CPU");
      }
      return Device::cuda(device.device_id);
    default:
      throw Unsupported(std::string(name) + " is on a device of DLPack type " +
                        std::to_string(device.device_type) + "; move it to the CPU or a CUDA GPU");
  }
}

/// Takes the export out of its capsule. The protocol marks that by renaming the capsule.
template <class Export>
std::shared_ptr<Export> consume(nb::handle capsule, const char* name, const char* used_name) {
  if (PyCapsule_IsValid(capsule.ptr(), name) == 0) return nullptr;
  auto* exported = static_cast<Export*>(PyCapsule_GetPointer(capsule.ptr(), name));
  PyCapsule_SetName(capsule.ptr(), used_name);
  return std::shared_ptr<Export>(exported, [](Export* self) {
    if (self->deleter != nullptr) self->deleter(self);
  });
}

}  // namespace

std::int64_t Shape::product() const {
  return std::accumulate(begin(), end(), std::int64_t{1}, std::multiplies<>());
}

nb::tuple Shape::tuple() const {
  auto result = nb::steal<nb::tuple>(PyTuple_New(rank_));
  if (!result.is_valid()) throw nb::python_error();
  for (int axis = 0; axis < rank_; ++axis) {
    PyTuple_SetItem(result.ptr(), axis, nb::int_(values_[axis]).release().ptr());
  }
  return result;
}

std::string Shape::text() const { return nb::repr(tuple()).c_str(); }

TensorSpec Array::spec() const {
  return {.type = type, .dims = dims.vector(), .strides = strides.vector(), .name = name};
}

nb::dlpack::dtype dlpack_type(DataType type) {
  return {.code = static_cast<std::uint8_t>(code_of(type)),
          .bits = static_cast<std::uint8_t>(bits_in(type)),
          .lanes = static_cast<std::uint16_t>(8 * size_of(type) / bits_in(type))};
}

Array array_from_view(nb::handle object, const char* name, const dlpack::View& view) {
  if (view.ndim < 0 || view.ndim > Shape::kMaxRank) {
    throw InvalidArgument(std::string(name) + " has " + std::to_string(view.ndim) +
                          " dims, more than any argument takes");
  }
  Array array;
  array.name = name;
  array.object = nb::borrow(object);
  array.data = static_cast<std::byte*>(view.data) + view.byte_offset;
  array.type = data_type(view.dtype, name);
  array.device = device_of(view.device, name);
  array.dims = Shape(view.shape, view.ndim);
  array.strides = Shape(view.shape, view.ndim);
  const bool has_strides = view.strides != nullptr && array.dims.product() != 0;
  std::int64_t row_major = 1;
  for (int axis = view.ndim - 1; axis >= 0; --axis) {
    array.strides[axis] = has_strides && view.shape[axis] > 1 ? view.strides[axis] : row_major;
    row_major *= std::max<std::int64_t>(view.shape[axis], 1);
  }
  return array;
}

Array array_from_capsule(nb::handle object, const char* name, nb::handle capsule) {
  if (auto exported = consume<dlpack::VersionedExport>(capsule, "dltensor_versioned",
                                                       "used_dltensor_versioned")) {
    if (exported->version.major != dlpack::kMajorVersion) {
      throw Unsupported(std::string(name) + " is exported as DLPack version " +
                        std::to_string(exported->version.major) + "; Treadle reads 0 and 1");
    }
    Array array = array_from_view(object, name, exported->view);
    array.writable = (exported->flags & (dlpack::kReadOnlyFlag | dlpack::kCopiedFlag)) == 0;
    array.lease = std::move(exported);
    return array;
  }
  if (auto exported = consume<dlpack::LegacyExport>(capsule, "dltensor", "used_dltensor")) {
    Array array = array_from_view(object, name, exported->view);
    array.lease = std::move(exported);
    return array;
  }
  throw InvalidArgument(std::string(name) + ".__dlpack__ returned " + nb::repr(capsule).c_str() +
                        ", but must return an unused DLPack capsule");
}

Shape row_major_strides(const Shape& dims) {
  Shape strides = dims;
  std::int64_t stride = 1;
  for (int axis = dims.rank() - 1; axis >= 0; --axis) {
    strides[axis] = stride;
    stride *= std::max<std::int64_t>(dims[axis], 1);
  }
  return strides;
}

Shape dense_strides(const Shape& dims, const Shape& like) {
  // A broadcast or reversed array has no order worth keeping.
  if (std::ranges::any_of(like, [](std::int64_t stride) { return stride <= 0; })) {
    return row_major_strides(dims);
  }
  const int last = dims.rank() - 1;
  Shape strides = dims;
  for (int axis = 0; axis < last; ++axis) {
    strides[axis] = std::max<std::int64_t>(dims[last], 1);
    for (int other = 0; other < last; ++other) {
      const bool inside = like[other] < like[axis] || (like[other] == like[axis] && other > axis);
      if (inside) strides[axis] *= std::max<std::int64_t>(dims[other], 1);
    }
  }
  strides[last] = 1;
  return strides;
}

}  // namespace treadle::python
