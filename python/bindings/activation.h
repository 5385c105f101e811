// The activations of `treadle.matmul`, `gated_mlp` and `moe`, as pointwise nodes.
#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <vector>

#include "plan_cache.h"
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
  void add_to(PlanKey& key) const { key.add(kind, constants[0], constants[1], constants[2]); }
  /// All the sums, or the gate's columns and the up value's.
  std::vector<Tensor> arguments_in(Graph& graph, Tensor sums, bool interleaved) const;
  /// `type` is that of the arithmetic.
  Tensor apply(Graph& graph, DataType type, const std::vector<Tensor>& x) const;
  /// At the sums whose `arguments_in` are `x`, rounded to `type`. Interleaved ones have a last dim
  /// of 2, so that no step has to copy them.
  Tensor gradient_of_sums(Graph& graph, DataType type, const std::vector<Tensor>& x,
                          Tensor gradient, bool interleaved) const;
};

}  // namespace treadle::python
