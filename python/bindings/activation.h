// The activations of `treadle.matmul` and `treadle.gated_mlp`, as pointwise nodes.
#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <vector>

#include "treadle/graph.h"

namespace treadle::python {

namespace nb = nanobind;

struct Activation {
  enum class Kind {
    kNone,
    kRelu,
    kGelu,
    kGeluTanh,
    kSilu,
    kSquaredRelu,
    // Of a gate and an up value.
    kSwiGlu,
    kClampedSwiGlu,
    kGeGlu,
    kGeGluTanh,
    kSituGlu,
  };

  Kind kind = Kind::kNone;
  /// In the order of `_CONSTANTS` in treadle/_matmul.py.
  std::array<double, 3> constants = {};

  /// From a name or None, and a sequence of numbers.
  static Activation from(nb::handle name, nb::handle constants);

  [[nodiscard]] int arguments() const { return kind >= Kind::kSwiGlu ? 2 : 1; }
  /// `type` is that of the arithmetic.
  Tensor apply(Graph& graph, DataType type, const std::vector<Tensor>& x) const;
  /// The gradient of each argument.
  std::vector<Tensor> differentiate(Graph& graph, DataType type, const std::vector<Tensor>& x,
                                    Tensor gradient) const;
};

}  // namespace treadle::python
