// A matrix argument that may be a `treadle.Quantized`, and the functions that make and undo one.
#pragma once

#include <array>
#include <optional>

#include "call.h"

namespace treadle::python {

/// To 16 bytes.
bool is_misaligned_on_gpu(const Array& array);
/// Copied if a matmul's engines cannot read it in place.
Array matmul_readable(Call& call, Array array);

/// An array, or a `treadle.Quantized`.
class MatrixArgument {
 public:
  /// The most arrays that it has.
  static constexpr std::size_t kArrays = 3;

  /// The array to start a `Call` with.
  static nb::object first_array(nb::handle object);

  MatrixArgument(Call& call, nb::handle object, const char* name);

  [[nodiscard]] bool is_quantized() const { return scales_.has_value(); }
  /// The values as the matrix that they stand for: transposed, in their real type, and with dims
  /// and strides that count elements.
  [[nodiscard]] const Array& matrix() const { return values_; }
  /// Of `matrix()`.
  [[nodiscard]] ScaleBlock block() const { return block_; }
  /// For `Call::run`: the values, the scales and the global scale, or null.
  [[nodiscard]] std::array<const Array*, kArrays> arrays() const;
  /// What the arrays do not tell.
  void add_to(PlanKey& key) const { key.add(block_.rows, block_.columns, is_swizzled_); }

  /// Sets a tensor for each of `arrays()`, and returns the matrix. A quantised one has `type`.
  Tensor add_to(Graph& graph, std::span<Tensor> tensors, DataType type) const;
  /// The matrix again, from those tensors. Each matmul needs its own to take over the scales.
  Tensor matrix_in(Graph& graph, std::span<const Tensor> tensors, DataType type) const;

 private:
  Array values_;
  std::optional<Array> scales_, global_scale_;
  ScaleBlock block_;
  bool is_swizzled_ = false;
};

/// The type to dequantise an operand to, for a matmul whose other operand has this type.
DataType dequantized_type(DataType other);

void bind_quantized(nb::module_& module);

}  // namespace treadle::python
