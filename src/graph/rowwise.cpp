#include "graph/rowwise.h"

#include <algorithm>

#include "graph/results.h"
#include "support/text.h"

namespace treadle::graph {

using support::refuse;

void require_rows(const Argument& argument) {
  const auto& dims = argument.spec.dims;
  if (dims.size() != 4 || dims[1] == 0 || dims[3] == 0 || std::ranges::max(dims) >= kDimLimit) {
    refuse(argument.label, " has dims ", dims, "; it needs (batch, heads, length, size), each ",
           "below 2^30, with the heads and the size at least 1");
  }
}

Argument describe_rows_like(TensorTable& tensors, Tensor result, std::string_view role,
                            DataType type, std::vector<std::int64_t> dims,
                            const TensorSpec& model) {
  OutputLayout layout = tensors[result.id].layout;
  const bool has_columns = model.dims.size() == 4 && dims == model.dims;
  if (model.ragged && !layout.ragged && layout.strides.empty()) {
    layout.ragged = discarded_layout({&model}, dims[1] * (has_columns ? dims[3] : 1)).ragged;
    if (!layout.ragged && has_columns) layout = {model.strides, model.ragged, layout.name};
  }
  const std::vector order = has_columns ? dimension_order(model) : std::vector{0, 1, 2, 3};
  return describe_result(tensors, result, role, type, std::move(dims), std::move(layout), order);
}

void require_packed_alike(const Argument& argument, const Argument& model) {
  if (argument.spec.ragged.has_value() == model.spec.ragged.has_value()) return;
  const auto storage = [](const Argument& of) { return of.spec.ragged ? "ragged" : "dense"; };
  refuse(argument.label, " is ", storage(argument), " but ", model.label, " is ", storage(model),
         "; both must be ragged, or both dense");
}

}  // namespace treadle::graph
