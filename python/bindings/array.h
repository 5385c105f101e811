// A Python array, seen through DLPack.
#pragma once

#include <nanobind/nanobind.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <string>
#include <vector>

#include "dlpack.h"
#include "treadle/plan.h"
#include "treadle/tensor.h"

namespace treadle::python {

namespace nb = nanobind;

/// The dims or the strides of an array. Held in place, since a call has microseconds to spend.
class Shape {
 public:
  static constexpr int kMaxRank = 6;

  Shape() = default;
  Shape(std::initializer_list<std::int64_t> values)
      : Shape(values.begin(), static_cast<int>(values.size())) {}
  Shape(const std::int64_t* values, int rank) : rank_(rank) {
    // A fixed count unrolls, where a copy of `rank` values would call memmove.
    for (int axis = 0; axis < kMaxRank; ++axis) values_[axis] = axis < rank ? values[axis] : 0;
  }

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] const std::int64_t* begin() const { return values_.data(); }
  [[nodiscard]] const std::int64_t* end() const { return begin() + rank_; }
  std::int64_t operator[](int axis) const { return values_[axis]; }
  std::int64_t& operator[](int axis) { return values_[axis]; }
  [[nodiscard]] std::int64_t back() const { return values_[rank_ - 1]; }
  std::int64_t& back() { return values_[rank_ - 1]; }
  bool operator==(const Shape& other) const = default;

  [[nodiscard]] std::int64_t product() const;
  [[nodiscard]] std::vector<std::int64_t> vector() const { return {begin(), end()}; }
  [[nodiscard]] nb::tuple tuple() const;
  /// "(2, 3)".
  [[nodiscard]] std::string text() const;

 private:
  std::array<std::int64_t, kMaxRank> values_ = {};
  int rank_ = 0;
};

struct Array {
  /// The argument's name, for messages.
  const char* name = "";
  nb::object object;
  /// Keeps a DLPack export alive.
  std::shared_ptr<void> lease;
  void* data = nullptr;
  DataType type = DataType::kFloat32;
  Device device;
  Shape dims;
  /// In elements, of which a pair of float4 is one. Those that mean nothing (of a dim of 1, or an
  /// empty array) are made row-major.
  Shape strides;
  bool writable = true;

  [[nodiscard]] int rank() const { return dims.rank(); }
  /// The array as it stands, for `Graph::input`.
  [[nodiscard]] TensorSpec spec() const;
};

Array array_from_view(nb::handle object, const char* name, const dlpack::View& view);
/// Consumes `capsule`, which `object.__dlpack__` returned.
Array array_from_capsule(nb::handle object, const char* name, nb::handle capsule);

nb::dlpack::dtype dlpack_type(DataType type);

Shape row_major_strides(const Shape& dims);
/// Dense strides for `dims`: the last is 1, and the others keep the order of `like`.
Shape dense_strides(const Shape& dims, const Shape& like);

}  // namespace treadle::python
