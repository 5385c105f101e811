// Each kernel of a pointwise region, and every operation in every type that it is computed in.
#include <gtest/gtest.h>

#include "engines/pointwise/cuda_config.h"
#include "graph/pointwise.h"
#include "planner/steps.h"
#include "shipped.h"

namespace treadle::engines {
namespace {

using enum DataType;

/// A graph whose steps can be had without a GPU.
class Sketch {
 public:
  Tensor input(DataType type, graph::Dims dims) {
    return state_.tensors.add({.spec = {type, std::move(dims)}});
  }

  Tensor add(graph::FusibleNode::Kind kind, std::vector<Tensor> arguments) {
    return state_.add(graph::add_fusible(state_.tensors, std::move(kind), std::move(arguments)));
  }

  Tensor call(Pointwise operation, std::vector<Tensor> arguments,
              std::optional<DataType> type = {}) {
    return add(graph::PointwiseCall{operation, {type}}, std::move(arguments));
  }

  void output(Tensor result) { state_.tensors[result.id].storage = graph::Storage::kOutput; }

  void expect_no_faults(int capability = 90, const Knobs& knobs = {}) {
    for (const auto& node : state_.nodes) {
      graph::describe(std::get<graph::FusibleNode>(node), state_.tensors);
    }
    for (const planner::Step& step : planner::split(state_).steps) {
      const auto& region = std::get<codegen::Region>(step.problem);
      Knobs unused = knobs;
      const auto source = RegionKernel(region, unused).request(region, capability).source;
      shipped::expect_no_faults(source.text, source);
    }
  }

 private:
  Graph::State state_;
};

TEST(ShippedPointwise, EachKernel) {
  Sketch sketch;
  for (const std::int64_t columns : {4096, 4097}) {
    const Tensor x = sketch.input(kBFloat16, {512, columns});
    const Tensor biased = sketch.call(Pointwise::kAdd, {x, sketch.input(kFloat32, {columns})});
    sketch.output(sketch.call(Pointwise::kGelu, {biased}, kBFloat16));
  }
  sketch.output(sketch.add(graph::Transpose{{1, 0}}, {sketch.input(kFloat16, {100, 200})}));
  for (const int axis : {0, 1}) {
    const Tensor x = sketch.input(kBFloat16, {1000, 1024});
    sketch.output(sketch.add(graph::Reduce{Reduction::kNorm2, {axis}, {}}, {x}));
    sketch.output(sketch.add(graph::Reduce{Reduction::kMin, {axis}, kFloat64}, {x}));
  }
  sketch.expect_no_faults();
  if (shipped::wants_more_kernels()) sketch.expect_no_faults(90, {{"index_bits", 64}});
}

TEST(ShippedPointwise, EveryOperation) {
  for (const DataType type : {kFloat32, kFloat64, kInt32, kInt64}) {
    if (type != kFloat32 && !shipped::wants_more_kernels()) continue;
    Sketch sketch;
    const std::vector arguments = {sketch.input(type, {64}), sketch.input(type, {64}),
                                   sketch.input(kBool, {64})};
    for (int i = 0; i <= static_cast<int>(Pointwise::kHash); ++i) {
      const auto operation = static_cast<Pointwise>(i);
      const auto end = arguments.begin() + graph::facts_of(operation).arguments;
      sketch.output(sketch.call(operation, {arguments.begin(), end}));
    }
    sketch.expect_no_faults();
  }
}

TEST(ShippedPointwise, EveryTypeWithAndWithoutFloat8Instructions) {
  Sketch sketch;
  for (int i = 0; i <= static_cast<int>(kUInt8); ++i) {
    const auto type = static_cast<DataType>(i);
    sketch.output(sketch.call(Pointwise::kNeg, {sketch.input(type, {64})}, type));
  }
  for (const int capability : {80, 90}) sketch.expect_no_faults(capability);
}

}  // namespace
}  // namespace treadle::engines
