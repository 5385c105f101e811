// The kernel for few rows by 4- and 8-bit weights. See shipped.h.
#include <gtest/gtest.h>

#include <string_view>

#include "engines/matmul/narrow.h"

#include "shipped.h"
#include "support/text.h"

namespace treadle::engines {
namespace {

using enum DataType;

struct NarrowVariant {
  std::string_view name;
  DataType weights, scales;
  std::int64_t block_depth;
  bool is_grouped = false;
};

// NOLINTNEXTLINE(readability-identifier-naming)
void PrintTo(const NarrowVariant& variant, std::ostream* out) { *out << variant.name; }

graph::MatmulProblem problem_of(const NarrowVariant& variant) {
  constexpr std::int64_t kExperts = 2;
  constexpr std::int64_t kColumns = 8192;
  constexpr std::int64_t kDepth = 2880;
  graph::TensorTable tensors;
  const Tensor a = tensors.add({.spec = {kBFloat16, {kExperts, 16, kDepth}}});
  const Tensor b =
      tensors.add({.spec = {kInt8, {kExperts, kDepth, kColumns}, {kDepth * kColumns, 1, kDepth}}});
  graph::MatmulProblem problem = validate(graph::add_matmul(tensors, a, b, {kBFloat16}), tensors);
  problem.b.type = variant.weights;
  const std::int64_t blocks = tile::ceil_div(kDepth, variant.block_depth);
  problem.b_scales = {
      .scales = {3, variant.scales, {kExperts, kColumns, blocks}, {kColumns * blocks, blocks, 1}},
      .block_depth = variant.block_depth};
  if (variant.is_grouped) {
    const graph::RowIndices indices = {{4, kInt32, {16}, {1}}, 16};
    problem.groups = {.offsets = {5, kInt32, {kExperts}, {1}},
                      .count = kExperts,
                      .gather_a = indices,
                      .scatter = indices};
  }
  return problem;
}

class ShippedNarrowKernels : public testing::TestWithParam<NarrowVariant> {};

TEST_P(ShippedNarrowKernels, CompileWithoutFaults) {
  const graph::MatmulProblem problem = problem_of(GetParam());
  int compiled = 0;
  for (const NarrowTiling& tiling : rank_narrow_tilings(problem, 132)) {
    const narrow::Config& config = tiling.config;
    const bool is_tight = config.tiles % config.teams == 0 &&
                          (config.spare_registers() < 12 || config.lines() == 256 ||
                           (config.uses_wgmma && config.teams > 1));
    if (compiled > 0 && (config.is_split || (!is_tight && !shipped::wants_all_kernels()))) continue;
    const std::string label =
        support::concat(config.rows(), 'x', config.columns(), " by ", config.teams, " teams",
                        config.uses_wgmma ? " with wgmma" : "");
    shipped::expect_no_faults(label, NarrowKernel(problem, config).request.source);
    ++compiled;
    if (!shipped::wants_more_kernels()) break;
  }
  EXPECT_GT(compiled, 0);
}

constexpr NarrowVariant kVariants[] = {{"NvFp4", kFloat4E2M1, kFloat8E4M3, 16},
                                       {"GroupedMxFp4", kFloat4E2M1, kFloat8E8M0, 32, true},
                                       {"Float8", kFloat8E4M3, kFloat32, 128},
                                       {"Int4", kInt4, kFloat16, 128}};
INSTANTIATE_TEST_SUITE_P(Narrow, ShippedNarrowKernels, testing::ValuesIn(kVariants),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace treadle::engines
