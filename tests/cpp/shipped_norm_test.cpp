// The kernel of a norm at the widths where its configuration changes, and with work fused to it.
#include <gtest/gtest.h>

#include "engines/norm/cuda_config.h"
#include "engines/norm/cuda_strips.h"
#include "planner/chains.h"
#include "planner/norms.h"
#include "shipped.h"
#include "support/text.h"

namespace treadle::engines {
namespace {

using enum DataType;

constexpr int kHopperSharedBytes = 227 * 1024;

/// A graph whose chain can be had without a GPU.
class NormSketch {
 public:
  NormSketch(bool subtract_mean, std::int64_t width, DataType type = kBFloat16,
             DataType weight_type = kBFloat16)
      : subtract_mean_(subtract_mean), width_(width), type_(type), weight_type_(weight_type) {}

  NormSketch& with_few_rows() {
    rows_ = 8;
    return *this;
  }

  /// A batch norm with its channels last.
  NormSketch& down_columns() {
    axis_ = 0;
    return *this;
  }

  NormSketch& forward(bool is_fused = false) {
    Tensor x = matrix();
    if (is_fused) output(x = add(graph::PointwiseCall{Pointwise::kAdd, {type_}}, {x, matrix()}));
    NormOptions options = {.axes = {axis_}, .subtract_mean = subtract_mean_, .scale = weight()};
    if (subtract_mean_) options.bias = weight();
    const NormResult result = described(graph::add_norm(state_.tensors, x, options));
    Tensor y = result.output;
    if (is_fused) {
      output(add(graph::Reduce{Reduction::kAbsMax, {0, 1}, {}}, {y}));
      y = add(graph::PointwiseCall{Pointwise::kMul, {kFloat8E4M3}}, {y, input(kFloat32, {1})});
    }
    output(y);
    output(result.statistics->inv_std);
    return *this;
  }

  NormSketch& backward() {
    const graph::Dims kept = graph::statistics_dims({}, {rows_, width_}, {axis_});
    NormStatistics statistics = {{}, input(kFloat32, kept)};
    if (subtract_mean_) statistics.mean = input(kFloat32, kept);
    const NormGradients gradients = described(graph::add_norm_backward(
        state_.tensors, {matrix(), matrix(), statistics, weight()}, {.axes = {axis_}}));
    output(gradients.x);
    output(*gradients.scale);
    if (subtract_mean_) output(*gradients.bias);
    return *this;
  }

  void expect_no_faults(int capability = 90) {
    const auto request_for = [&](const auto& chain) -> std::optional<runtime::KernelRequest> {
      Knobs none;
      if (axis_ == 0) {
        const StripKernel strips(chain, {"", capability, 132, kHopperSharedBytes}, none);
        return strips.obstacle ? std::nullopt : std::optional(strips.request(capability));
      }
      const ChainKernel rows(chain, kHopperSharedBytes, none);
      return rows.obstacle ? std::nullopt : std::optional(rows.request(chain, capability));
    };
    state_.problems.resize(state_.nodes.size());
    std::vector steps = planner::split_with_norms(state_).steps;
    planner::chain_regions(state_, steps,
                           [&](const auto& chain) { return request_for(chain).has_value(); });
    const std::string label =
        support::concat(subtract_mean_ ? "LayerNorm" : "RMSNorm", " of width ", width_, " in ",
                        name_of(type_), " and ", name_of(weight_type_));
    ASSERT_EQ(steps.size(), 1) << label;
    const auto& chain = std::get<codegen::RowChain>(steps[0].problem);
    shipped::expect_no_faults(label, request_for(chain)->source);
  }

 private:
  Tensor input(DataType type, graph::Dims dims) {
    return state_.tensors.add({.spec = {type, std::move(dims)}});
  }
  Tensor matrix() { return input(type_, {rows_, width_}); }
  Tensor weight() { return input(weight_type_, {width_}); }
  void output(Tensor result) { state_.tensors[result.id].storage = graph::Storage::kOutput; }

  template <class Node>
  decltype(Node::result) described(const Node& node) {
    graph::describe(node, state_.tensors);
    return state_.add(node);
  }
  Tensor add(graph::FusibleNode::Kind kind, std::vector<Tensor> arguments) {
    return described(graph::add_fusible(state_.tensors, std::move(kind), std::move(arguments)));
  }

  Graph::State state_;
  bool subtract_mean_;
  int axis_ = 1;
  std::int64_t rows_ = 40000, width_;
  DataType type_, weight_type_;
};

TEST(ShippedNorm, Sample) {
  NormSketch(true, 4096).forward().expect_no_faults();
  NormSketch(true, 16384).backward().expect_no_faults();
  NormSketch(false, 768).forward(true).expect_no_faults(80);
  NormSketch(true, 256).down_columns().forward().expect_no_faults();
  if (!shipped::wants_more_kernels()) return;

  std::vector<std::pair<DataType, DataType>> types = {{kBFloat16, kBFloat16}};
  if (shipped::wants_all_kernels()) {
    types.insert(types.end(), {{kFloat16, kFloat16}, {kBFloat16, kFloat32}, {kFloat32, kFloat32}});
  }
  for (const auto& [type, weight_type] : types) {
    for (const std::int64_t channels : {8, 64, 2048}) {
      NormSketch(true, channels, type, weight_type).down_columns().forward().expect_no_faults();
      NormSketch(true, channels, type, weight_type).down_columns().backward().expect_no_faults();
    }
    for (const std::int64_t width : {128, 768, 1001, 4095, 4096, 5120, 8192, 12288, 16384, 32768}) {
      for (const bool subtract_mean : {false, true}) {
        NormSketch(subtract_mean, width, type, weight_type).forward().expect_no_faults();
        if (width > 16384) continue;
        NormSketch(subtract_mean, width, type, weight_type)
            .with_few_rows()
            .forward()
            .expect_no_faults();
        NormSketch(subtract_mean, width, type, weight_type).forward(true).expect_no_faults();
        NormSketch(subtract_mean, width, type, weight_type).backward().expect_no_faults();
      }
    }
  }
}

}  // namespace
}  // namespace treadle::engines
