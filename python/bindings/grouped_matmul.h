#pragma once

#include <nanobind/nanobind.h>

#include <optional>

#include "treadle/graph.h"

namespace treadle::python {

struct GatheredRows {
  Tensor rows;
  std::optional<Tensor> gather = {};
};

/// Of the weights (E, K, N) between `inputs` and a product, or with `transposes` (E, N, K).
Tensor weight_gradient(Graph& graph, GatheredRows inputs, GatheredRows gradients, Tensor offsets,
                       DataType type, bool transposes);

void bind_grouped_matmul(nanobind::module_& module);

}  // namespace treadle::python
