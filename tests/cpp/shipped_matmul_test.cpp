// The matmul kernels. See shipped.h.
#include <gtest/gtest.h>

#include <set>
#include <string_view>

#include "engines/matmul/sm80_kernel.h"
#include "engines/matmul/sm90_kernel.h"
#include "engines/matmul/stages.h"
#include "graph/state.h"
#include "planner/neighbours.h"
#include "shipped.h"
#include "support/text.h"

namespace treadle::engines::sm90 {
namespace {

using enum DataType;

enum class Epilogue { kNone, kBiasGeluResidual, kSwiGlu };

struct MatmulVariant {
  std::string_view name;
  Epilogue epilogue;
  DataType type = kBFloat16;
  /// For the portable kernel.
  int capability = 90;
  bool allows_tf32 = false;
  bool gathers = false;
};

// NOLINTNEXTLINE(readability-identifier-naming)
void PrintTo(const MatmulVariant& variant, std::ostream* out) { *out << variant.name; }

graph::MatmulProblem matmul_of(Epilogue epilogue, DataType type) {
  constexpr std::int64_t kSize = 8192;
  Graph::State state;
  const auto input = [&](graph::Dims dims) {
    return state.tensors.add({.spec = {kBFloat16, std::move(dims)}});
  };
  const auto add = [&](graph::FusibleNode::Kind kind, std::vector<Tensor> arguments) {
    const auto node = graph::add_fusible(state.tensors, std::move(kind), std::move(arguments));
    state.problems.emplace_back();
    return state.add(node);
  };
  const auto call = [&](Pointwise operation, std::vector<Tensor> arguments) {
    return add(graph::PointwiseCall{operation, {}}, std::move(arguments));
  };
  const Tensor a = state.tensors.add({.spec = {type, {kSize, kSize}}});
  const Tensor b = state.tensors.add({.spec = {type, {kSize, kSize}, {1, kSize}}});
  const auto node = graph::add_matmul(state.tensors, a, b, {});
  Tensor y = state.add(node);
  state.problems.emplace_back(validate(node, state.tensors));
  if (epilogue == Epilogue::kBiasGeluResidual) {
    y = call(Pointwise::kGelu, {call(Pointwise::kAdd, {y, input({kSize})})});
    y = call(Pointwise::kAdd, {y, input({kSize, kSize})});
  } else if (epilogue == Epilogue::kSwiGlu) {
    const auto half = [&](std::int64_t first) {
      return add(graph::Slices{{{}, {first, first + kSize / 2}}}, {y});
    };
    y = call(Pointwise::kMul, {call(Pointwise::kSwish, {half(0)}), half(kSize / 2)});
  }
  y = add(graph::PointwiseCall{Pointwise::kIdentity, {kBFloat16}}, {y});
  state.tensors[y.id].storage = graph::Storage::kOutput;
  for (std::size_t i = 1; i < state.nodes.size(); ++i) {
    graph::describe(std::get<graph::FusibleNode>(state.nodes[i]), state.tensors);
  }
  std::vector<planner::Step> steps = planner::split(state).steps;
  planner::absorb_regions(state.tensors, steps);
  EXPECT_EQ(steps.size(), 1);
  return std::get<graph::MatmulProblem>(steps.at(0).problem);
}

graph::MatmulProblem matmul_of(const MatmulVariant& variant) {
  graph::MatmulProblem problem = matmul_of(variant.epilogue, variant.type);
  problem.allows_tf32 = variant.allows_tf32;
  if (!variant.gathers) return problem;
  std::vector<graph::Operand*> operands = {&problem.a, &problem.b};
  for (graph::Operand& input : problem.epilogue.inputs) operands.push_back(&input);
  for (graph::Operand& output : problem.epilogue.outputs) operands.push_back(&output);
  for (graph::Operand* operand : operands) graph::pad_to_rank(*operand, 3);
  problem.epilogue.dims = problem.epilogue.outputs[0].dims;
  const graph::Operand indices = {0, kInt32, {problem.rows()}, {1}};
  problem.groups = {.offsets = indices, .count = 8, .gather_a = {{indices, problem.rows()}}};
  if (graph::is_float8(variant.type)) {
    const graph::Operand scales = {0, kFloat32, {1, problem.rows(), 64}, {0, 64, 1}};
    problem.a_scales = {scales, 1, 128};
    problem.b_scales = {scales, 128, 128, false, {0, problem.columns()}};
  }
  return problem;
}

class ShippedMatmulKernels : public testing::TestWithParam<MatmulVariant> {};

TEST_P(ShippedMatmulKernels, CompileWithoutFaults) {
  const graph::MatmulProblem problem = matmul_of(GetParam());
  std::set<std::string> seen;
  for (const Tiling& tiling : rank_tilings(problem, 132)) {
    const matmul::Config& config = tiling.config;
    const bool is_tight =
        config.spare_registers() <= (config.is_float8() ? 104 : 64) || config.columns == 256;
    if (!seen.empty() && !is_tight && !shipped::wants_all_kernels()) continue;
    const std::string label =
        support::concat(config.consumers, 'x', config.row_blocks, 'x', config.columns,
                        config.swapped ? " swapped" : "", config.is_split ? " split" : "",
                        config.takes_turns ? " turns" : "", config.is_joined ? " joined" : "");
    if (!seen.insert(label).second) continue;
    graph::MatmulProblem own = problem;
    if (config.is_split) MatmulStages(own).defer_epilogue(own, tiling.parts);
    shipped::expect_no_faults(label, MatmulKernel(own, config).request.source);
    if (!shipped::wants_more_kernels()) break;
  }
  EXPECT_FALSE(seen.empty());
}

constexpr MatmulVariant kHopperVariants[] = {
    {"Plain", Epilogue::kNone},
    {"BiasGeluResidual", Epilogue::kBiasGeluResidual},
    {"SwiGlu", Epilogue::kSwiGlu},
    {"Float8", Epilogue::kBiasGeluResidual, kFloat8E4M3},
    {"Int8", Epilogue::kNone, kInt8},
    {"GatheredGroups", Epilogue::kSwiGlu, kBFloat16, 90, false, true},
    {"ScaledGroups", Epilogue::kSwiGlu, kFloat8E4M3, 90, false, true}};
INSTANTIATE_TEST_SUITE_P(Sm90, ShippedMatmulKernels, testing::ValuesIn(kHopperVariants),
                         testing::PrintToStringParamName());

class ShippedPortableMatmulKernels : public testing::TestWithParam<MatmulVariant> {};

TEST_P(ShippedPortableMatmulKernels, CompileWithoutFaults) {
  const MatmulVariant& variant = GetParam();
  const graph::MatmulProblem problem = matmul_of(variant);
  const int kibibytes = variant.capability == 80 ? 163 : variant.capability == 90 ? 227 : 99;
  const runtime::DeviceFacts device = {"", variant.capability, 108, kibibytes * 1024};
  int compiled = 0;
  for (const sm80::Tiling& tiling : sm80::rank_tilings(problem, device)) {
    if (tiling.parts > 1 || (tiling.swapped && !shipped::wants_all_kernels())) continue;
    if (graph::is_float8(variant.type) && !tiling.computes_b()) continue;
    if (compiled == (shipped::wants_more_kernels() ? 4 : 1) && !shipped::wants_all_kernels()) break;
    const runtime::KernelRequest request =
        sm80::MatmulKernel(problem, tiling, variant.capability).request;
    EXPECT_LE(request.shared_bytes, device.shared_bytes_per_block);
    shipped::expect_no_faults(testing::PrintToString(tiling.knobs()), request.source);
    ++compiled;
  }
  EXPECT_GT(compiled, 0);
}

constexpr MatmulVariant kPortableVariants[] = {
    {"SwiGluForAmpere", Epilogue::kSwiGlu, kBFloat16, 80},
    {"Int8ForAda", Epilogue::kBiasGeluResidual, kInt8, 89},
    {"Float32ForAda", Epilogue::kNone, kFloat32, 89},
    {"Tf32ForAmpere", Epilogue::kNone, kFloat32, 80, true},
    {"ConvertedFloat8ForAda", Epilogue::kNone, kFloat8E4M3, 89},
    {"GatheredGroupsForAmpere", Epilogue::kSwiGlu, kBFloat16, 80, false, true},
    {"Float64ForHopper", Epilogue::kNone, kFloat64}};
INSTANTIATE_TEST_SUITE_P(Sm80, ShippedPortableMatmulKernels, testing::ValuesIn(kPortableVariants),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace treadle::engines::sm90
