// The convolution kernels. See shipped.h.
#include <gtest/gtest.h>

#include "engines/conv/kernels.h"
#include "runtime/generations.h"
#include "shipped.h"

namespace treadle::engines::convolution {
namespace {

using graph::ConvPass;

struct Layer {
  std::int64_t channels, size, taps, stride = 1, groups = 1;
  DataType type = DataType::kBFloat16;
};

graph::ConvProblem problem_of(const Layer& layer, ConvPass pass) {
  const auto [channels, size, taps, stride, groups, type] = layer;
  graph::TensorTable tensors;
  const auto image = [&, type = type](std::int64_t count, std::int64_t depth, std::int64_t side) {
    return tensors.add(
        {.spec = {
             type, {count, depth, side, side}, {side * side * depth, 1, side * depth, depth}}});
  };
  const Tensor x = image(128, channels, size);
  const Tensor weight = image(channels, channels / groups, taps);
  const Tensor y = image(128, channels, size / stride);
  const std::vector padding(2, taps / 2);
  const ConvOptions options = {{{stride, stride}, {}, padding, padding}, false, type};
  const auto dims = tensors[(pass == ConvPass::kDataGradient ? x : weight).id].spec.dims;
  return validate(add_conv(tensors, {pass, x, weight, y, dims, options, {}}), tensors);
}

void check(const Layer& layer, ConvPass pass) {
  const graph::ConvProblem problem = problem_of(layer, pass);
  const auto source = layer.groups > 1 ? depthwise_kernel(problem, 80) : sm90_kernel(problem, 132);
  shipped::expect_no_faults(source.text, source);
}

TEST(ShippedConvKernels, CompileWithoutFaults) {
  check({64, 56, 3, 2}, ConvPass::kDataGradient);
  check({384, 28, 3, 1, 384}, ConvPass::kForward);
  if (!shipped::wants_more_kernels()) return;
  check({256, 14, 3, 1, 1, DataType::kFloat8E4M3}, ConvPass::kForward);
  for (const Layer& layer : {Layer{64, 56, 3}, Layer{256, 14, 3}, Layer{128, 56, 3, 2},
                             Layer{96, 56, 3, 2, 96}, Layer{96, 56, 7, 1, 96}}) {
    for (const ConvPass pass :
         {ConvPass::kForward, ConvPass::kDataGradient, ConvPass::kWeightGradient}) {
      check(layer, pass);
    }
  }
}

/// Gives the image a float32 scale and bias for each channel.
void add_prologue(graph::ConvProblem& problem) {
  const codegen::Access& image = problem.source();
  const codegen::Access channels = {{0, DataType::kFloat32, image.dims, {0, 0, 1, 0, 0, 0}}};
  codegen::Region region = {image.dims, {}, {image, channels, channels}, {image}, {}};
  codegen::Expression& work = region.expression;
  const codegen::Value x = convert(work.input(0, image.type), channels.type);
  work.add_result(x * work.input(1, channels.type) + work.input(2, channels.type));
  problem.prologue = region;
}

void check_portable(const Layer& layer, ConvPass pass, int capability, int fuses) {
  graph::ConvProblem problem = problem_of(layer, pass);
  add_prologue(problem);
  const runtime::DeviceFacts device = {"", capability, 108, runtime::shared_bytes_of(capability)};
  const auto source = sm80_kernel(
      problem, device, {{pass == ConvPass::kWeightGradient ? "fuses_b" : "fuses_a", fuses}});
  shipped::expect_no_faults(source.text, source);
}

TEST(ShippedConvKernels, PortableOnesCompileWithoutFaults) {
  check_portable({256, 14, 3}, ConvPass::kForward, 80, 1);
  if (!shipped::wants_more_kernels()) return;
  for (const Layer& layer : {Layer{64, 56, 1}, Layer{256, 14, 3}, Layer{128, 56, 3, 2}}) {
    for (const int fuses : {0, 1}) {
      check_portable(layer, ConvPass::kForward, 89, fuses);
      check_portable(layer, ConvPass::kDataGradient, 80, fuses);
      check_portable(layer, ConvPass::kWeightGradient, 120, fuses);
    }
  }
}

}  // namespace
}  // namespace treadle::engines::convolution
