// Pointwise work beside other operations, and what is refused. Its values are tested from Python.
#include <numeric>

#include "planner/neighbours.h"
#include "support.h"

namespace treadle::tests {
namespace {

using testing::ElementsAre;
using Floats = std::vector<float>;
using enum Pointwise;

void execute(const Plan& plan, const std::vector<Binding>& bindings) {
  std::vector<unsigned char> workspace(plan.workspace_bytes(), 0xff);
  plan.execute(bindings, {workspace.data(), workspace.size()});
}

Floats counting(std::size_t count) {
  Floats values(count);
  std::iota(values.begin(), values.end(), 0.0F);
  return values;
}

/// Q, K and V as views of (1, 2 tokens, 3, 4 columns), with Q scaled to 0 so that V is averaged.
struct PackedAttention {
  Graph graph;
  Tensor packed = graph.input({.dims = {1, 2, 3, 4}});
  Tensor result;

  PackedAttention() {
    const auto part = [this](int i) {
      return graph.transpose(graph.slice(packed, {{}, {}, {i, i + 1}}), {0, 2, 1, 3});
    };
    const Tensor q = graph.pointwise(kMul, {part(0), graph.constant(0)});
    result = graph.pointwise(kNeg, {graph.attention(q, part(1), part(2)).output});
    graph.output(result);
  }
};

TEST(Fusion, GivesAttentionViewsWithoutCopies) {
  PackedAttention c;
  const Plan plan = c.graph.build();
  EXPECT_EQ(plan.engines().size(), 3);
  const Floats packed = counting(24);
  Floats result(8);
  execute(plan, {{c.packed, packed.data()}, {c.result, result.data()}});
  EXPECT_THAT(result, ElementsAre(-14, -15, -16, -17, -14, -15, -16, -17));
}

TEST(Fusion, ExplainsEachStep) {
  const std::string text = PackedAttention().graph.build().explain();
  EXPECT_THAT(text, HasSubstr("step 0: pointwise region over (1, 1, 2, 4), engine cpu\n"
                              "  fuses slice (0), transpose (1), mul (2)\n"
                              "  not cuda: it needs tensors on a CUDA device\n"
                              "step 1: attention, engine cpu\n"));
  EXPECT_THAT(text, HasSubstr("not sm90: it needs tensors on a CUDA device"));
}

TEST(Fusion, ListsCandidatesThatBuildWhatTheyName) {
  const ScriptedEngine engine;
  PackedAttention c;
  const std::vector<PlanOptions> candidates = c.graph.candidates();
  ASSERT_EQ(candidates.size(), 2);
  EXPECT_THAT(c.graph.build(candidates[0]).engines(), ElementsAre("cpu", "scripted", "cpu"));
  EXPECT_THAT(c.graph.build(candidates[1]).engines(), ElementsAre("cpu", "cpu", "cpu"));
  EXPECT_THAT(c.graph.build(candidates[1]).explain(),
              HasSubstr("not scripted: another engine was asked for"));
}

TEST(Fusion, WritesInPlaceOnlyWithoutTheOverlapCheck) {
  Graph graph;
  const Tensor x = graph.input({.dims = {3}});
  const Tensor y = graph.pointwise(kAddSquare, {x, x});
  graph.output(y);
  Floats values = counting(3);
  const std::vector<Binding> bindings = {{x, values.data()}, {y, values.data()}};
  EXPECT_REFUSED(execute(graph.build(), bindings), "overlaps");
  execute(graph.build({.check_overlap = false}), bindings);
  EXPECT_THAT(values, ElementsAre(0, 2, 6));
}

TEST(Fusion, ReadsATensorAsItWasBeforeOrAfterAnUpdate) {
  Graph graph;
  const Tensor fresh = graph.input({.dims = {1, 1, 1, 2}});
  const Tensor k = graph.input({.dims = {1, 1, 2, 2}});
  const Tensor v = graph.input({.dims = {1, 1, 2, 2}});
  const Tensor lengths = graph.input({DataType::kInt32, {1}});
  const Tensor before = graph.reshape(k, {4});
  graph.append_kv({fresh, fresh, k, v, lengths});
  const Tensor change = graph.pointwise(kSub, {graph.reshape(k, {4}), before});
  graph.output(change);

  const Floats rows = {10, 20};
  const int length = 1;
  Floats keys = counting(4), values(4), result(4);
  execute(graph.build(), {{fresh, rows.data()},
                          {k, keys.data()},
                          {v, values.data()},
                          {lengths, &length},
                          {change, result.data()}});
  EXPECT_THAT(result, ElementsAre(0, 0, 8, 17));
}

TEST(Fusion, LetsAnOperationTakeTheRegionsBesideIt) {
  Graph::State state;
  const auto negated = [&state](Tensor x) {
    return state.add(graph::add_fusible(state.tensors, graph::PointwiseCall{kNeg, {}}, {x}));
  };
  const Tensor x = state.tensors.add({.spec = {.dims = {1, 1, 2, 4}}});
  const Tensor q = negated(x);
  const auto attention = graph::add_attention(state.tensors, q, x, x, {});
  const Tensor output = state.add(attention).output;
  const Tensor result = negated(output);
  state.tensors[result.id].storage = graph::Storage::kOutput;
  graph::describe(std::get<graph::FusibleNode>(state.nodes[0]), state.tensors);
  state.problems = {{}, graph::validate(attention, state.tensors), {}};
  graph::describe(std::get<graph::FusibleNode>(state.nodes[2]), state.tensors);

  std::vector<planner::Step> steps = planner::split(state).steps;
  planner::Neighbours neighbours(state.tensors, steps, 1);
  const codegen::Region* prologue = neighbours.writer_of(q.id);
  const codegen::Region* epilogue = neighbours.reader_of(output.id);
  ASSERT_TRUE(prologue != nullptr && epilogue != nullptr);
  EXPECT_EQ(neighbours.writer_of(x.id), nullptr);
  EXPECT_TRUE(neighbours.is_used_beyond(output.id, nullptr));
  EXPECT_FALSE(neighbours.is_used_beyond(output.id, epilogue));
  EXPECT_EQ(neighbours.take(prologue).inputs[0].id, x.id);
  EXPECT_EQ(neighbours.take(epilogue).outputs[0].id, result.id);
  planner::absorb_regions(state.tensors, steps);
  ASSERT_EQ(steps.size(), 1);
  EXPECT_THAT(steps[0].nodes, ElementsAre(0, 1, 2));
}

TEST(Fusion, RefusesTooManySteps) {
  Graph graph;
  Tensor x = graph.input({.dims = {2}});
  for (int i = 0; i <= 4096; ++i) x = graph.reduce(Reduction::kSum, x, {0});
  graph.output(x);
  EXPECT_REFUSED(graph.check_support(), "more than 4096 steps");
}

TEST(Fusion, RefusesWrongOperations) {
  using Add = std::function<Tensor(Graph&, Tensor)>;
  const std::vector<std::pair<Add, const char*>> cases = {
      {[](Graph& g, Tensor x) { return g.pointwise(kAdd, {x}); }, "it takes 2"},
      {[](Graph& g, Tensor) { return g.pointwise(kAdd, {}); }, "it takes 2"},
      {[](Graph& g, Tensor x) { return g.pointwise(Pointwise(999), {x}); }, "not a Pointwise"},
      {[](Graph& g, Tensor x) { return g.pointwise(kExp, {x}, {.alpha = 1}); }, "exp has none"},
      {[](Graph& g, Tensor x) { return g.pointwise(kExp, {x}, {DataType(99)}); }, "not a DataType"},
      {[](Graph& g, Tensor x) { return g.pointwise(kSoftplus, {x}, {.beta = 0}); }, "beta"},
      {[](Graph& g, Tensor x) {
         return g.pointwise(kAdd, {x, g.input({.dims = {2}})});
       },
       "do not broadcast"},
      {[](Graph& g, Tensor) { return g.pointwise(kNeg, {Tensor{}}); }, "not a tensor of this"},
      {[](Graph& g, Tensor) { return g.constant(0.5, DataType::kInt32); }, "not a value of int32"},
      {[](Graph& g, Tensor x) { return g.index(x, 2); }, "axis is 2"},
      {[](Graph& g, Tensor x) {
         return g.reduce(Reduction::kSum, x, {1, -1});
       },
       "twice"},
      {[](Graph& g, Tensor x) { return g.reduce(Reduction(99), x, {1}); }, "not a Reduction"},
      {[](Graph& g, Tensor x) { return g.reshape(x, {5}); }, "must also hold 6"},
      {[](Graph& g, Tensor x) { return g.reshape(x, {-1}); }, "none negative"},
      {[](Graph& g, Tensor x) {
         return g.reshape(x, {1LL << 40, 1LL << 40});
       },
       "2^48"},
      {[](Graph& g, Tensor x) {
         return g.slice(x, {{0, 1, 0}});
       },
       "step is 0"},
      {[](Graph& g, Tensor x) {
         return g.slice(x, {{}, {}, {}});
       },
       "at most one for each"},
      {[](Graph& g, Tensor x) {
         return g.transpose(x, {0, 0});
       },
       "each axis once"},
      {[](Graph& g, Tensor) { return g.concatenate({}, 0); }, "it takes 1 to 1024"},
      {[](Graph& g, Tensor x) {
         return g.concatenate({x, g.transpose(x, {1, 0})}, 0);
       },
       "only along axis 0"},
  };
  for (const auto& one : cases) {
    Graph graph;
    const Tensor x = graph.input({.dims = {2, 3}});
    EXPECT_REFUSED((graph.output(one.first(graph, x)), graph.validate()), one.second);
  }
}

}  // namespace
}  // namespace treadle::tests
