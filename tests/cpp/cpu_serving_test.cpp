// A server's step as one plan, whose operations depend on each other through the cache.
#include <gtest/gtest.h>

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "treadle/treadle.h"

namespace treadle {
namespace {

TEST(ServingStep, AttentionSeesTheRowThatTheSamePlanAppends) {
  Graph graph;
  const TensorSpec row = {DataType::kFloat32, {1, 1, 1, 1}};
  const TensorSpec pool = {DataType::kFloat32, {2, 1, 2, 1}};
  const Tensor q = graph.input(row);
  const Tensor k = graph.input(row);
  const Tensor v = graph.input(row);
  const Tensor k_pool = graph.input(pool);
  const Tensor v_pool = graph.input(pool);
  const Tensor lengths = graph.input({DataType::kInt32, {1}});
  const Tensor table = graph.input({DataType::kInt32, {1, 2}});

  AttentionOptions options;
  options.k_page_table = options.v_page_table = table;
  options.kv_lengths = graph
                           .append_kv({k, v, k_pool, v_pool, lengths},
                                      {.k_page_table = table, .v_page_table = table})
                           .kv_lengths;
  // The new row is in both parts, and so counts twice.
  const AttentionResult merged = graph.merge_attention(
      {graph.attention(q, k_pool, v_pool, options), graph.attention(q, k, v)});
  graph.output(merged.output);
  const Plan plan = graph.build();

  std::vector<std::byte> workspace(plan.workspace_bytes());
  std::vector<float> keys(4, NAN);
  std::vector<float> values(4, NAN);
  const std::vector<std::int32_t> pages = {1, 0};
  const float zero = 0;
  float sum = 0;
  for (std::int32_t held = 0; held < 4; ++held) {
    const auto value = static_cast<float>(1 << held);
    float out = NAN;
    plan.execute({{q, &zero},
                  {k, &zero},
                  {v, &value},
                  {k_pool, keys.data()},
                  {v_pool, values.data()},
                  {lengths, &held},
                  {table, pages.data()},
                  {merged.output, &out}},
                 {workspace.data(), workspace.size()});
    sum += value;
    EXPECT_NEAR(out, (sum + value) / static_cast<float>(held + 2), 1e-5);
  }
  EXPECT_EQ(values, (std::vector<float>{4, 8, 1, 2}));
}

}  // namespace
}  // namespace treadle
