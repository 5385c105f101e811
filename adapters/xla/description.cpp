#include "xla/description.h"

#include <algorithm>
#include <utility>

#include "treadle/error.h"

namespace treadle::xla {
namespace {

/// From the array's order to the graph's, or back.
std::vector<std::int64_t> reordered(std::vector<std::int64_t> values, Order order) {
  if (order == Order::kRowsBeforeHeads && values.size() == 4) std::swap(values[1], values[2]);
  return values;
}

std::vector<std::int64_t> graph_strides(const TensorSpec& array, Order order) {
  std::vector<std::int64_t> strides(array.dims.size());
  std::int64_t stride = 1;
  for (std::size_t axis = strides.size(); axis-- > 0;) {
    strides[axis] = stride;
    if (__builtin_mul_overflow(stride, std::max<std::int64_t>(array.dims[axis], 1), &stride)) {
      throw InvalidArgument(array.name + " has 2^63 elements or more");
    }
  }
  return reordered(std::move(strides), order);
}

Operand* operand_named(std::vector<Operand>& operands, const std::string& name) {
  for (Operand& operand : operands) {
    if (operand.spec.name == name) return &operand;
  }
  return nullptr;
}

}  // namespace

Description::Description(std::string_view text)
    : request(text), engine(request.word("engine").value_or("")) {
  for (const TensorSpec& spec : request.inputs) inputs.push_back({spec});
  for (const std::string& name : request.results) results.push_back({{.name = name}});
  add_operation(*this);
  graph.validate();

  request.check_options_are_used();
  for (const Operand& operand : inputs) {
    if (known_inputs_.erase(operand.spec.name) != 0) continue;
    throw InvalidArgument(request.operation + " has no use for " + operand.spec.name);
  }
  for (const Operand& operand : results) {
    if (operand.tensor) continue;
    throw InvalidArgument(request.operation + " has no result " + operand.spec.name);
  }
}

const TensorSpec* Description::find(const std::string& name) {
  known_inputs_.insert(name);
  const Operand* const operand = operand_named(inputs, name);
  return operand != nullptr ? &operand->spec : nullptr;
}

std::optional<Tensor> Description::optional_input(const std::string& name, Order order) {
  const TensorSpec* const array = find(name);
  if (array == nullptr) return std::nullopt;
  return operand_named(inputs, name)->tensor = graph.input(
             {array->type, reordered(array->dims, order), graph_strides(*array, order), {}, name});
}

Tensor Description::input(const std::string& name, Order order) {
  if (const auto tensor = optional_input(name, order)) return *tensor;
  throw InvalidArgument(name + " is None, but must be an array");
}

bool Description::wants(const std::string& result) const {
  return std::ranges::find(request.results, result) != request.results.end();
}

void Description::offer(const std::string& name, std::optional<Tensor> tensor, Order order) {
  Operand* const result = operand_named(results, name);
  if (result == nullptr || !tensor) return;
  graph.validate();
  result->spec.type = graph.spec(*tensor).type;
  result->spec.dims = reordered(graph.spec(*tensor).dims, order);
  result->tensor = tensor;
  graph.output(*tensor, {graph_strides(result->spec, order), {}, name});
}

}  // namespace treadle::xla
