#include "graph/pool_node.h"

#include "graph/groups.h"
#include "graph/results.h"
#include "support/text.h"

namespace treadle::graph {

using support::refuse;

PoolNode add_pool(TensorTable& tensors, PoolPass pass, Tensor x,
                  std::optional<Tensor> output_gradient, const PoolOptions& options) {
  mark_elements_as_read(tensors, {{"x", x}, {"output_gradient", output_gradient}});
  return {pass, x, output_gradient, options, add_result(tensors)};
}

PoolProblem validate(const PoolNode& node, TensorTable& tensors) {
  const PoolOptions& options = node.options;
  const Argument x = argument_of(tensors, node.x, "x");
  require_float(x);
  check_image_dims(x.label, x.spec.dims);
  if (options.mode < PoolMode::kMax || options.mode > PoolMode::kAverageWithPadding) {
    refuse("mode is ", static_cast<int>(options.mode), ", which is not a member of PoolMode");
  }
  if (options.size.empty()) refuse("the window has no size; give one for each spatial dim");
  if (node.pass == PoolPass::kIndices && options.mode != PoolMode::kMax) {
    refuse("the mode is an average, but only maxima have indices");
  }
  PoolProblem problem = {node.pass, options.mode,
                         window_axes(x.spec.dims, options.size, options.window), dense_operand(x)};
  const auto windows = dims_of_windows(x.spec.dims, x.spec.dims[1], problem.axes);
  if (node.output_gradient) {
    const Argument gradient = argument_of(tensors, *node.output_gradient, "output_gradient");
    if (gradient.spec.dims != windows || gradient.spec.type != x.spec.type) {
      refuse(gradient.label, " is ", name_of(gradient.spec.type), " with dims ", gradient.spec.dims,
             ", but the pooling gives ", name_of(x.spec.type), " with ", windows);
    }
    add_spatial_axes(problem.output_gradient.emplace(dense_operand(gradient)));
  }
  problem.result = image_result(tensors, node.result, "the pooling",
                                node.pass == PoolPass::kIndices ? DataType::kInt32 : x.spec.type,
                                node.output_gradient ? x.spec.dims : windows, x.spec);
  add_spatial_axes(problem.x);
  add_spatial_axes(problem.result);
  return problem;
}

std::vector<OperandUse> operands_of(const PoolProblem& problem) {
  std::vector<OperandUse> uses = {{"x", &problem.x}, {"the pooling", &problem.result}};
  if (problem.output_gradient) uses.push_back({"output_gradient", &*problem.output_gradient});
  return uses;
}

}  // namespace treadle::graph
