#include "graph/fusible_node.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <utility>

#include "graph/arithmetic_types.h"
#include "graph/operands.h"
#include "graph/pointwise.h"
#include "graph/results.h"
#include "graph/storage_types.h"
#include "support/text.h"

namespace treadle::graph {
namespace {

using std::int64_t;
using support::refuse;
using Arguments = std::vector<Argument>;

constexpr std::size_t kMostConcatenated = 1024;
// What the engines of other operations may ask of an address or a stride.
constexpr int64_t kAliasAlignment = 16;

/// What a kind of node infers of its result.
struct Inferred {
  DataType type;
  Dims dims;
  /// Gives the order of the axes in memory. Without one they are row-major.
  const TensorSpec* model = nullptr;
};

/// Along how many elements a tensor really moves.
int64_t distinct_elements(const TensorSpec& spec) {
  int64_t count = 1;
  for (std::size_t i = 0; i < spec.dims.size(); ++i)
    count *= spec.strides[i] > 0 ? spec.dims[i] : 1;
  return count;
}

Dims broadcast_dims(const Arguments& arguments) {
  Dims dims;
  for (const Argument& argument : arguments) {
    const Dims& own = argument.spec.dims;
    const Dims before = dims;
    if (own.size() > dims.size()) dims.insert(dims.begin(), own.size() - dims.size(), 1);
    auto dim = dims.end() - std::ssize(own);
    for (const int64_t size : own) {
      if (*dim != size && *dim != 1 && size != 1) {
        refuse(argument.label, " has dims ", own, ", which do not broadcast with ", before,
               "; counted from the last, each pair must be equal or include a 1");
      }
      if (*dim == 1) *dim = size;
      ++dim;
    }
  }
  return dims;
}

Inferred infer(const PointwiseCall& call, const Arguments& arguments) {
  check_pointwise(call.operation, arguments.size(), call.options);
  std::vector<DataType> types;
  const TensorSpec* model = &arguments[0].spec;
  for (const Argument& argument : arguments) {
    types.push_back(argument.spec.type);
    if (distinct_elements(argument.spec) > distinct_elements(*model)) model = &argument.spec;
  }
  return {result_type(call.operation, types, call.options), broadcast_dims(arguments), model};
}

Inferred infer(const Index& index, const Arguments& arguments) {
  const auto& [label, id, spec] = arguments[0];
  const int64_t size = spec.dims[checked_axis(index.axis, label, spec.dims)];
  if (index.type == DataType::kInt32 && size > int64_t{1} << 31) {
    refuse("an index of type int32 cannot count to ", size - 1, "; use int64");
  }
  return {index.type, spec.dims, &spec};
}

Inferred infer(const Reduce& reduce, const Arguments& arguments) {
  const auto& [label, id, spec] = arguments[0];
  Dims dims = spec.dims;
  const char* const mode = name_of(reduce.mode);
  std::array<bool, kMaxRank> seen = {};
  for (const int given : reduce.axes) {
    const int axis = checked_axis(given, label, spec.dims);
    if (std::exchange(seen[axis], true)) {
      refuse(mode, " is over axis ", axis, " twice; name each axis once");
    }
    dims[axis] = 1;
  }
  return {reduce.type.value_or(compute_type(reduce.mode, spec.type, {})), dims, &spec};
}

Inferred infer(const View& view, const Arguments& arguments) {
  const auto& [label, id, spec] = arguments[0];
  return {spec.type, viewed_dims(view, label, spec.dims)};
}

Inferred infer(const Concatenate& concatenate, const Arguments& arguments) {
  if (arguments.empty() || arguments.size() > kMostConcatenated) {
    refuse("concatenate was given ", arguments.size(), " tensors; it takes 1 to ",
           kMostConcatenated);
  }
  const TensorSpec& first = arguments[0].spec;
  const int axis = checked_axis(concatenate.axis, arguments[0].label, first.dims);
  Dims dims = first.dims;
  dims[axis] = 0;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const TensorSpec& spec = arguments[i].spec;
    Dims others = spec.dims;
    if (others.size() == dims.size()) others[axis] = dims[axis];
    if (others != dims || spec.type != first.type) {
      refuse("tensors[", i, "] is ", name_of(spec.type), " with dims ", spec.dims,
             ", but tensors[0] is ", name_of(first.type), " with dims ", first.dims,
             "; they may differ only along axis ", axis);
    }
    dims[axis] += spec.dims[axis];
  }
  return {first.type, dims, &first};
}

/// Whether the engines of other operations take it as readily as a copy.
bool is_well_placed(const TensorRecord& record, const Placement& placement) {
  const TensorSpec& spec = record.spec;
  const auto is_aligned = [&spec](int64_t elements) {
    return elements * size_of(spec.type) % kAliasAlignment == 0;
  };
  const auto& strides = placement.reversed_strides;
  if (is_storage_type(spec.type)) return placement.offset * bits_in(spec.type) % 8 == 0;
  if (!record.is_read_by_rows) return is_aligned(placement.offset);
  return (strides[0] == 1 || spec.dims.empty() || spec.dims.back() == 1) &&
         is_aligned(placement.offset) &&
         std::all_of(strides.begin() + 1, strides.end(), is_aligned);
}

/// False while there is no output.
bool outputs_have_strides(const TensorTable& tensors) {
  bool has_output = false;
  for (int id = 0; id < tensors.size(); ++id) {
    if (tensors[id].storage != Storage::kOutput) continue;
    if (tensors[id].layout.strides.empty()) return false;
    has_output = true;
  }
  return has_output;
}

/// Gives a view the strides that it has within its argument, where that can spare a copy.
void fold_view(const View& view, int argument_id, TensorTable& tensors, TensorRecord& result) {
  const TensorRecord& argument = tensors[argument_id];
  const Alias base = argument.alias.value_or(Alias{argument_id, 0});
  const Dims& dims = argument.spec.dims;
  const auto placement =
      viewed(view, dims, Placement::of(dims, argument.spec.strides, base.offset));
  if (!placement || std::ranges::min(placement->reversed_strides) < 0) return;
  if (result.is_read && !(argument.is_in_memory && is_well_placed(result, *placement))) return;

  const Dims strides = placement->strides(result.spec.dims.size());
  if (std::ranges::count(result.spec.dims, 0) > 0) return;
  for (std::size_t axis = 0; axis < strides.size(); ++axis) {
    if (result.spec.dims[axis] > 1) result.spec.strides[axis] = strides[axis];
  }
  result.is_in_memory = argument.is_in_memory;
  if (argument.is_in_memory) result.alias = Alias{base.base, placement->offset};
}

}  // namespace

FusibleNode add_fusible(TensorTable& tensors, FusibleNode::Kind kind,
                        std::vector<Tensor> arguments) {
  for (const Tensor argument : arguments) tensors.check_handle(argument, "an argument");
  const Tensor result = add_result(tensors);
  for (const Tensor argument : arguments) tensors[argument.id].is_consumed = true;
  return {std::move(kind), std::move(arguments), result};
}

Tensor add_constant(TensorTable& tensors, double value, DataType type) {
  const int bits = 8 * size_of(type);
  if (!is_real(type)) {
    const bool is_signed = type != DataType::kBool && type != DataType::kUInt8;
    const double end = type == DataType::kBool ? 2 : std::ldexp(1, is_signed ? bits - 1 : bits);
    if (value != std::trunc(value) || value >= end || value < (is_signed ? -end : 0)) {
      refuse("the constant ", value, " is not a value of ", name_of(type),
             "; choose a type that holds it");
    }
  }
  return tensors.add({.spec = {.type = type},
                      .storage = Storage::kIntermediate,
                      .constant = value,
                      .is_in_memory = false});
}

Tensor add_host_scalar(TensorTable& tensors, DataType type, std::string name) {
  size_of(type);
  return tensors.add(
      {.spec = {.type = type, .name = std::move(name)}, .is_on_host = true, .is_in_memory = false});
}

const char* name_of(const FusibleNode& node) {
  if (const auto* call = std::get_if<PointwiseCall>(&node.kind))
    return facts_of(call->operation).name;
  if (const auto* reduce = std::get_if<Reduce>(&node.kind)) return name_of(reduce->mode);
  if (const auto* view = std::get_if<View>(&node.kind)) return name_of(*view);
  return std::holds_alternative<Index>(node.kind) ? "index" : "concatenate";
}

void describe(const FusibleNode& node, TensorTable& tensors) {
  static constexpr std::array kRoles = {"arguments[0]", "arguments[1]", "arguments[2]"};
  const bool is_call = std::holds_alternative<PointwiseCall>(node.kind);
  Arguments arguments;
  for (const Tensor tensor : node.arguments) {
    const std::size_t place = arguments.size();
    const char* role = is_call && place < kRoles.size() ? kRoles[place] : "the argument";
    const Argument& argument = arguments.emplace_back(argument_of(tensors, tensor, role));
    dense_operand(argument);
    if (!std::holds_alternative<View>(node.kind))
      refuse_storage_type(argument.label, argument.spec.type);
    element_count(argument.label, argument.spec.dims);
  }
  const auto [type, dims, model] =
      std::visit([&](const auto& kind) { return infer(kind, arguments); }, node.kind);

  TensorRecord& result = tensors[node.result.id];
  describe_like(tensors, node.result, "the result", type, dims,
                model != nullptr ? *model : TensorSpec{});

  result.alias.reset();
  result.is_in_memory =
      std::holds_alternative<Reduce>(node.kind) || std::holds_alternative<Concatenate>(node.kind);
  const auto* view = std::get_if<View>(&node.kind);
  if (view != nullptr && result.storage != Storage::kOutput) {
    fold_view(*view, arguments[0].id, tensors, result);
  }
  if (view != nullptr && is_storage_type(type) && std::ranges::count(dims, 0) > 0) {
    result.alias = tensors[arguments[0].id].alias.value_or(Alias{arguments[0].id, 0});
  }
  if (!result.alias || result.storage == Storage::kOutput) {
    refuse_storage_type({"the result", result.spec.name}, type);
  }
}

void describe_like(TensorTable& tensors, Tensor result, std::string_view role, DataType type,
                   const Dims& dims, const TensorSpec& model) {
  const TensorRecord& record = tensors[result.id];
  OutputLayout layout = record.layout;
  const Label label = {role, record.layout.name};
  if (layout.ragged) refuse(label, " is ragged; it must be a dense tensor");
  element_count(label, dims);
  if (layout.strides.empty()) {
    layout.strides = strides_like(label, dims, model);
    // The GPU engines of other operations need the last axis innermost, but images are best left
    // channels-last. Outputs would inherit that, so it needs all of them to have their strides.
    const bool is_channels_last = dims.size() > 2 && dims[1] > 1 && layout.strides[1] == 1;
    if (record.is_read_by_rows ||
        (record.is_read && !(is_channels_last && outputs_have_strides(tensors)))) {
      layout.strides = compact_strides(label, dims, dimension_order({type, dims, layout.strides}));
    }
  }
  describe_result(tensors, result, role, type, dims, std::move(layout), {});
}

Dims strides_like(const Label& label, const Dims& dims, const TensorSpec& model) {
  const Dims strides = Placement::of(model.dims, model.strides).strides(dims.size());
  std::vector<int> order(dims.size());
  std::iota(order.begin(), order.end(), 0);
  std::vector<int> moving = order;
  std::erase_if(moving, [&](int axis) { return strides[axis] == 0; });
  std::ranges::stable_sort(moving, std::greater(), [&](int axis) { return strides[axis]; });
  auto next = moving.begin();
  for (int& axis : order) axis = strides[axis] == 0 ? axis : *next++;
  return compact_strides(label, dims, order);
}

}  // namespace treadle::graph
