// What only the C++ API can say of mask plans and SiLU weights. The Python tests have the numbers.
#include "support.h"

namespace treadle::tests {
namespace {

TEST(MaskPlan, OneGraphMakesItAndAnotherUsesIt) {
  // Query i sees key i + 1 alone, so its output is that key's value.
  std::vector<std::int32_t> ends = {1, 2, 2, 3};
  const TensorSpec ends_spec = {DataType::kInt32, {1, 1, 2, 2}};
  Graph planning;
  const Tensor intervals = planning.input(ends_spec);
  const Tensor map = planning.plan_mask({2, 3, intervals}).by_queries;
  planning.output(map);
  const Plan planner = planning.build();
  EXPECT_EQ(planner.workspace_bytes(), 0) << "nothing asks for the map by keys";
  std::vector<std::int32_t> cells(2);
  planner.execute({{intervals, ends.data()}, {map, cells.data()}});

  Graph graph;
  const Tensor q = graph.input({.dims = {1, 1, 2, 1}});
  const Tensor v = graph.input({.dims = {1, 1, 3, 1}});
  const Tensor given_map = graph.input(planning.spec(map));
  const Tensor given_ends = graph.input(ends_spec);
  const Tensor output =
      graph.attention(q, v, v, {.mask = MaskPlan{given_map, {}, given_ends}}).output;
  graph.output(output);
  const Plan plan = graph.build();
  std::vector<float> queries = {1, -1};
  std::vector<float> values = {3, 5, 7};
  std::vector<float> result(2);
  std::vector<std::max_align_t> workspace(plan.workspace_bytes() / sizeof(std::max_align_t) + 1);
  plan.execute({{q, queries.data()},
                {v, values.data()},
                {given_map, cells.data()},
                {given_ends, ends.data()},
                {output, result.data()}},
               {workspace.data(), plan.workspace_bytes()});
  EXPECT_EQ(result, (std::vector<float>{5, 7}));
}

/// Validates attention under the plan of the description that `describe` returns.
template <class Describe>
void attend_under(Describe describe) {
  Case call;
  const auto integers = [&call](std::vector<std::int64_t> dims,
                                std::vector<std::int64_t> strides = {}) {
    return call.graph.input({DataType::kInt32, std::move(dims), std::move(strides)});
  };
  call.options.mask = call.graph.plan_mask(describe(integers));
  call.validate();
}

#define EXPECT_MASK_REFUSED(words, ...) \
  EXPECT_REFUSED(attend_under([](auto integers) { return MaskDescription{__VA_ARGS__}; }), words)

TEST(MaskPlan, RefusesWhatDoesNotFit) {
  EXPECT_MASK_REFUSED("both intervals and bits", 5, 7, integers({1, 1, 5, 2}),
                      integers({1, 1, 5, 1}));
  EXPECT_MASK_REFUSED("one for each of 5 queries", 5, 7, integers({1, 1, 4, 2}));
  EXPECT_MASK_REFUSED("a bit for each of 40 keys", 5, 40, {}, integers({1, 1, 5, 1}));
  EXPECT_MASK_REFUSED("the last must be 1", 5, 7, {}, integers({1, 1, 5, 2}, {0, 0, 1, 5}));
  EXPECT_MASK_REFUSED("plan the mask for 5 queries and 7 keys", 5, 0, integers({1, 1, 5, 2}));
  EXPECT_MASK_REFUSED("needs blocks too", .block_counts = integers({1, 1, 1}));
  EXPECT_MASK_REFUSED("is packed, so attention needs", .q_extent = 5, .kv_extent = 7,
                      .packed_queries = PackedTokens{integers({3}), 10});
}

TEST(MaskPlan, TheBackwardPassNeedsItsMapByKeys) {
  Graph graph;
  const Tensor x = graph.input({.dims = {1, 1, 5, 8}});
  AttentionOptions options = {.mask = graph.plan_mask({5, 5}), .silu_divisor = 5};
  options.mask->by_keys.reset();
  graph.output(graph.attention_backward({x, x, x, {}, {}, x}, options).q);
  EXPECT_REFUSED(graph.validate(), "needs the mask's map by keys");
}

TEST(SiluWeights, HaveNoLseAndNoOtherSteps) {
  Case with_lse;
  with_lse.options.silu_divisor = 7;
  with_lse.lse.emplace();
  EXPECT_REFUSED(with_lse.validate(), "have no LSE");

  Case with_cap;
  with_cap.options = {.softcap = 30, .silu_divisor = 7};
  EXPECT_THAT(thrown_by([&] { with_cap.validate(); }),
              HasSubstr("Unsupported: SiLU weights do not go with softcap"));
}

}  // namespace
}  // namespace treadle::tests
