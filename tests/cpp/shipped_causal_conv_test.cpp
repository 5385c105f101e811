// The causal convolutions, through the real compiler.
#include <gtest/gtest.h>

#include <cstdint>
#include <set>
#include <string>

#include "engines/causal_conv/cuda_plan.h"
#include "shipped.h"

namespace treadle::engines::conv {
namespace {

using enum graph::CausalConv::Role;
using Form = graph::CausalConv::Form;

struct Variant {
  Form form = Form::kDirect;
  std::int64_t width = 4;
  bool backward = false;
  bool channels_last = false;
  bool packed = false;
  DataType type = DataType::kBFloat16;
  int capability = 90;
};

Problem problem_of(const Variant& variant) {
  constexpr std::int64_t kChannels = 1024;
  constexpr std::int64_t kTokens = 32768;
  Problem problem = {{variant.form, true}, {}, 1, kChannels, kTokens, variant.width, 0, 1, 4};
  graph::Operand rows = {0, variant.type, {1, kChannels, kTokens}, {0, kTokens, 1}};
  if (variant.channels_last) rows.strides = {0, 1, kChannels};
  const auto add = [&](Role role) { problem.operands[role] = rows; };
  for (const Role role : {kX, kWeight, variant.backward ? kXGradient : kOutput}) add(role);
  problem.operands[kWeight]->strides = {0, variant.width, 1};
  if (variant.backward) {
    add(kOutputGradient);
    add(kWeightGradient);
  }
  if (variant.packed) add(kOffsets);
  if (variant.packed || variant.form == Form::kUpdate) add(kState);
  if (variant.form == Form::kBackToBack) problem.mixer_width = 7;
  return problem;
}

void check(const Variant& variant) {
  static std::set<std::string> seen;
  const runtime::DeviceFacts device = {"", variant.capability, 132};
  const Problem problem = problem_of(variant);
  const auto launches = variant.form == Form::kFft ? plan_fft(problem, device, {}).launches
                                                   : plan_direct(problem, device, {}).launches;
  ASSERT_FALSE(launches.empty());
  for (const Launch& launch : launches) {
    const runtime::KernelSource& source = launch.kernel.source;
    const std::string label = source.architecture + source.text;
    if (seen.insert(label).second) shipped::expect_no_faults(label, source);
  }
}

TEST(ShippedCausalConvKernels, CompileWithoutFaults) {
  check({.channels_last = true});
  check({.backward = true, .channels_last = true});
  check({.form = Form::kFft, .width = 8192, .capability = 80});
  if (!shipped::wants_more_kernels()) return;
  for (const bool backward : {false, true}) {
    for (const bool last : {false, true}) {
      for (const int width : {2, 3, 4, 8, 128}) {
        for (const bool packed : {false, true})
          check({Form::kDirect, width, backward, last, packed});
      }
      for (const DataType type : {DataType::kFloat16, DataType::kFloat32}) {
        check({Form::kDirect, 4, backward, last, false, type});
      }
      check({Form::kBackToBack, 3, backward, last});
    }
    for (const int width : {512, 2048, 4096, 8192, 32768}) check({Form::kFft, width, backward});
  }
  check({.form = Form::kUpdate});
}

}  // namespace
}  // namespace treadle::engines::conv
