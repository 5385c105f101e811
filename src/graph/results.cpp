#include "graph/results.h"

#include <algorithm>
#include <array>
#include <limits>
#include <numeric>

#include "support/text.h"

namespace treadle::graph {
namespace {

using support::refuse;

constexpr std::array kTokenMajor = {0, 2, 1, 3};

bool counts_tokens(const TensorSpec& spec) {
  return spec.ragged && spec.ragged->multiplier == spec.strides[2];
}

}  // namespace

Tensor add_result(TensorTable& tensors) {
  return tensors.add({.spec = {}, .storage = Storage::kIntermediate});
}

std::vector<int> dimension_order(const TensorSpec& model) {
  const auto weight = [&model](int dim) {
    const bool says_nothing = model.strides[dim] <= 0 || (model.ragged && dim == 0);
    return says_nothing ? std::numeric_limits<std::int64_t>::max() : model.strides[dim];
  };
  std::vector<int> order(model.dims.size());
  std::iota(order.begin(), order.end(), 0);
  if (order.empty()) return order;
  std::sort(order.begin(), order.end() - 1,
            [&](int a, int b) { return weight(a) != weight(b) ? weight(a) > weight(b) : a < b; });
  return order;
}

Argument describe_result(TensorTable& tensors, Tensor tensor, std::string_view role, DataType type,
                         std::vector<std::int64_t> dims, OutputLayout layout,
                         std::span<const int> dense_order) {
  if (layout.strides.empty()) {
    const auto order = layout.ragged ? std::span<const int>(kTokenMajor) : dense_order;
    layout.strides = compact_strides({role, layout.name}, dims, order.first(dims.size()));
  }
  tensors[tensor.id].spec = {type, std::move(dims), std::move(layout.strides), layout.ragged,
                             std::move(layout.name)};
  const Argument result = argument_of(tensors, tensor, role);
  check_writable(result.label, result.spec);
  return result;
}

OutputLayout discarded_layout(std::initializer_list<const TensorSpec*> models,
                              std::int64_t row_elements) {
  for (const TensorSpec* model : models) {
    if (counts_tokens(*model) && model->ragged->total_rows) {
      return {.ragged = Ragged{model->ragged->offsets, row_elements, model->ragged->total_rows}};
    }
  }
  return {};
}

void check_fillable(const Argument& result) {
  const Ragged& ragged = *result.spec.ragged;
  if (!ragged.total_rows || *ragged.total_rows >= kDimLimit) {
    refuse("fill_unused_rows needs the size of ", result.label,
           "; give it a total_rows below 2^30");
  }
  if (!counts_tokens(result.spec)) {
    refuse("fill_unused_rows needs offsets that count tokens, but ", result.label,
           " has the multiplier ", ragged.multiplier, "; use its row stride, ",
           result.spec.strides[2]);
  }
}

}  // namespace treadle::graph
