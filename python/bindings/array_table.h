// The arrays of a call that has many, some of them optional, and their tensors in its graph.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "call.h"
#include "quantized.h"

namespace treadle::python {

struct Slot {
  std::size_t place;
  /// Null if the array is left out.
  const Array* array;

  explicit operator bool() const { return array != nullptr; }
  const Array* operator->() const { return array; }
};

class ArrayTable {
 public:
  explicit ArrayTable(Call& call) : call_(call) {}

  /// None leaves the slot empty. The array is copied if engines cannot read it in place.
  Slot read(nb::handle object, const char* name);
  /// The slot of its values. Those of its scales follow.
  Slot add(const MatrixArgument& matrix);
  /// A new contiguous result, or an empty slot.
  Slot allocate(const char* name, DataType type, const Shape& dims, bool is_wanted = true);
  /// A result in the caller's array, or a new one if that is None.
  Slot result(nb::handle given, const char* name, DataType type, const Shape& dims);
  /// A new result that the caller has allocated.
  Slot hold(Array result);

  [[nodiscard]] Arrays arrays() const { return {pointers_.data(), count_}; }
  /// The results, in order, after the call has run.
  [[nodiscard]] nb::list results() const;

 private:
  static constexpr std::size_t kMostArrays = 24;

  Slot add(const Array* array);

  Call& call_;
  std::array<std::optional<Array>, kMostArrays> held_;
  std::array<const Array*, kMostArrays> pointers_;
  /// For each result, what the caller gave.
  std::array<nb::object, kMostArrays> given_;
  std::size_t count_ = 0;
};

/// Gives each array of a table its tensor.
class SlotTensors {
 public:
  SlotTensors(Graph& graph, const ArrayTable& table)
      : graph_(graph), arrays_(table.arrays()), tensors_(arrays_.size()) {}

  Tensor input(Slot slot);
  std::optional<Tensor> optional_input(Slot slot);
  /// With its dims before the last as one.
  Tensor rows(Slot slot);
  /// A quantised matrix has `type`.
  Tensor matrix(Slot slot, const MatrixArgument& argument, DataType type);

  /// The tensor has the array's elements, in any shape if the array is contiguous.
  void output(Slot slot, Tensor tensor);

  /// For `Describe`. An array that has no tensor yet is an input that nothing reads.
  std::vector<Tensor> finish() &&;

 private:
  Graph& graph_;
  Arrays arrays_;
  std::vector<Tensor> tensors_;
};

/// The dims before the last as one.
Shape matrix_dims(const Shape& dims);

/// Throws InvalidArgument: "<name> has shape ..., but must be <expected>".
[[noreturn]] void refuse_shape(const Array& array, const std::string& expected);

}  // namespace treadle::python
