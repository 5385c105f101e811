#include "graph/conv_node.h"

#include "graph/arithmetic_types.h"
#include "graph/groups.h"
#include "graph/results.h"
#include "support/text.h"
#include "tile/scalars.h"

namespace treadle::graph {
namespace {

using codegen::Access;
using std::int64_t;
using support::refuse;

/// A kernel may pad each tap's channels to so many.
constexpr int64_t kChannelBlock = 128;

void split_axis(Operand& operand, int axis, int64_t outer) {
  const int64_t inner = operand.dims[axis] / outer;
  const int64_t stride = operand.strides[axis];
  operand.dims[axis] = inner;
  operand.strides[axis] = inner > 1 ? stride : 0;
  operand.dims.insert(operand.dims.begin() + axis, outer);
  operand.strides.insert(operand.strides.begin() + axis, outer > 1 ? inner * stride : 0);
}

void split_filter(Access& filter, int64_t groups, bool flips) {
  add_spatial_axes(filter);
  split_axis(filter, 0, groups);
  for (int axis = 3; flips && axis < 3 + kSpatialAxes; ++axis) {
    filter.offset += (filter.dims[axis] - 1) * filter.strides[axis];
    filter.strides[axis] *= -1;
  }
}

Access read_operand(TensorTable& tensors, Tensor tensor, std::string_view role, ConvPass pass) {
  const Argument argument = argument_of(tensors, tensor, role);
  const DataType type = argument.spec.type;
  const bool is_byte = type == DataType::kInt8 || type == DataType::kUInt8;
  if (!is_real(type) && !(is_byte && pass == ConvPass::kForward)) {
    refuse(argument.label, " has type ", name_of(type),
           "; a convolution takes floats, and its forward pass integers of 8 bits too");
  }
  check_image_dims(argument.label, argument.spec.dims);
  return {dense_operand(argument)};
}

int64_t count_groups(const std::vector<int64_t>& x, const std::vector<int64_t>& weight) {
  const auto refuse_dims = [&](const char* rule) {
    refuse("x has dims ", x, " and weight has ", weight, "; ", rule);
  };
  if (x.size() != weight.size()) refuse_dims("they must have equally many");
  if (x[1] % weight[1] != 0) refuse_dims("the channels of x must be a multiple of the weight's");
  const int64_t groups = x[1] / weight[1];
  if (weight[0] == 0 || weight[0] % groups != 0) {
    refuse_dims("the groups, which are the ratio of their channels, must share the filters evenly");
  }
  return groups;
}

}  // namespace

void split_groups(Operand& image, int64_t groups) {
  add_spatial_axes(image);
  split_axis(image, 1, groups);
}

ConvNode add_conv(TensorTable& tensors, ConvNode node) {
  const auto unless = [&node](ConvPass pass, Tensor tensor) {
    return node.pass == pass ? std::nullopt : std::optional(tensor);
  };
  mark_elements_as_read(tensors, {{"x", unless(ConvPass::kDataGradient, node.x)},
                                  {"weight", unless(ConvPass::kWeightGradient, node.weight)},
                                  {"output_gradient", unless(ConvPass::kForward, node.y)}});
  node.result = add_result(tensors);
  return node;
}

ConvProblem validate(const ConvNode& node, TensorTable& tensors) {
  const ConvPass pass = node.pass;
  const auto operand = [&](ConvPass computes, Tensor tensor, std::string_view role) -> Access {
    if (pass != computes) return read_operand(tensors, tensor, role, pass);
    if (pass != ConvPass::kForward) check_image_dims({role, {}}, node.result_dims);
    return {{kSums, {}, node.result_dims, {}}};
  };
  ConvProblem problem = {.pass = pass,
                         .x = operand(ConvPass::kDataGradient, node.x, "x"),
                         .weight = operand(ConvPass::kWeightGradient, node.weight, "weight"),
                         .y = operand(ConvPass::kForward, node.y, "output_gradient"),
                         .axes = {},
                         .epilogue = {},
                         .result = {},
                         .allows_tf32 = node.options.allow_tf32};
  const std::vector<int64_t> filter = problem.weight.dims;
  const int64_t groups = count_groups(problem.x.dims, filter);
  problem.axes =
      window_axes(problem.x.dims, {filter.begin() + 2, filter.end()}, node.options.window);
  const int64_t channels = tile::round_up(std::max(filter[0] / groups, filter[1]), kChannelBlock);
  if (problem.taps() * channels >= kDimLimit) {
    refuse("weight has dims ", filter, "; its taps times a group's channels must be below 2^30");
  }
  const std::vector<int64_t> windows = dims_of_windows(problem.x.dims, filter[0], problem.axes);
  if (pass == ConvPass::kForward) problem.y.dims = windows;
  if (problem.y.dims != windows) {
    refuse("output_gradient has dims ", problem.y.dims, ", but the convolution gives ", windows);
  }

  Access& computed = pass == ConvPass::kForward        ? problem.y
                     : pass == ConvPass::kDataGradient ? problem.x
                                                       : problem.weight;
  const DataType sums = sum_type_of(problem.source().type, problem.factor().type);
  const TensorSpec model = tensors[problem.source().id].spec;
  problem.result = image_result(tensors, node.result, "the convolution",
                                node.options.type.value_or(sums), computed.dims, model);
  computed = {problem.result};
  split_groups(problem.x, groups);
  split_groups(problem.y, groups);
  split_filter(problem.weight, groups, node.options.flip_filter);

  codegen::Region& epilogue = problem.epilogue;
  epilogue.dims = computed.dims;
  epilogue.inputs = {{{kSums, sums, computed.dims, std::vector<int64_t>(computed.dims.size())}}};
  epilogue.outputs = {computed};
  // Storing rounds anyway.
  const bool is_held = held_as(computed.type) == sums;
  epilogue.expression.add_result(
      convert(epilogue.expression.input(0, sums), is_held ? sums : computed.type));
  computed.id = kSums;
  return problem;
}

std::vector<OperandUse> operands_of(const ConvProblem& problem) {
  std::vector<OperandUse> uses = {
      {"x", &problem.x}, {"weight", &problem.weight}, {"output_gradient", &problem.y}};
  for (const OperandUse& use : operands_of(problem.epilogue)) uses.push_back(use);
  if (problem.prologue) {
    for (const OperandUse& use : operands_of(*problem.prologue)) uses.push_back(use);
    std::erase_if(uses, [&problem](const OperandUse& use) {
      return use.operand == &problem.source() || use.operand == problem.prologue->outputs.data();
    });
  }
  std::erase_if(uses, [](const OperandUse& use) { return use.operand->id == kSums; });
  return uses;
}

}  // namespace treadle::graph
