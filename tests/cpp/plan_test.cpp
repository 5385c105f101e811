// The choice of engine, the checks of `execute`, and the life of a plan.
#include <cmath>
#include <random>
#include <thread>

#include "support.h"

namespace treadle::tests {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::StartsWith;
using Floats = std::vector<float>;

Floats random_floats(std::size_t count, unsigned seed) {
  std::mt19937 random(seed);
  Floats values(count);
  for (float& value : values) value = std::normal_distribution<float>()(random);
  return values;
}

/// With a workspace of exactly the size asked for, full of NaN.
void execute(const Plan& plan, const std::vector<Binding>& bindings) {
  std::vector<unsigned char> workspace(plan.workspace_bytes(), 0xff);
  plan.execute(bindings, {workspace.data(), workspace.size()});
}

TEST(Planner, TakesTheFirstEngineThatAccepts) {
  ScriptedEngine engine;
  EXPECT_THAT(Case().describe().build({.knobs = {{"stages", 3}}}).engines(),
              ElementsAre("scripted"));
  EXPECT_EQ(engine.knobs, (Knobs{{"stages", 3}}));
  EXPECT_THAT(Case().describe().build({.engine = "cpu"}).engines(), ElementsAre("cpu"));
  engine.decline = "not today";
  EXPECT_THAT(Case().describe().build().engines(), ElementsAre("cpu"));
}

TEST(Planner, DoesNotReplaceANamedEngineThatDeclines) {
  ScriptedEngine engine;
  engine.decline = "not today";
  EXPECT_THAT(thrown_by([] { (void)Case().describe().build({.engine = "scripted"}); }),
              AllOf(StartsWith("Unsupported"), HasSubstr("scripted: not today")));
  EXPECT_REFUSED((void)Case().describe().build({.engine = "gpu"}),
                 R"(engine is "gpu"; it must be one of "scripted", "sm90_decode", "sm90", "cpu")");
}

TEST(Planner, DoesNotReplaceAnEngineWhoseBuildFails) {
  ScriptedEngine engine;
  engine.on_build = [](Device) { throw Error("the compiler crashed"); };
  EXPECT_EQ(thrown_by([] { (void)Case().describe().build(); }), "Error: the compiler crashed");
}

TEST(Planner, RefusesAGraphThatWritesNothing) {
  EXPECT_REFUSED((void)Graph().build(), "no operation");
  Case c;
  c.output.reset();
  EXPECT_REFUSED((void)c.describe().build(), "no result of operation 0 is used");
}

TEST(Planner, PacksTheUnwantedOutputOfARaggedBatch) {
  const ScriptedEngine engine;
  Case c;
  c.q = {.dims = {2, 6, 1000, 8},
         .strides = {0, 8, 48, 1},
         .ragged = Ragged{c.graph.input({DataType::kInt32, {3}}), 48, 1001}};
  c.output.reset();
  c.lse.emplace();
  EXPECT_EQ(c.describe().build().workspace_bytes(), 1001 * 6 * 16 * sizeof(float));
}

/// A plan of the scripted engine, with every buffer cut from one block of memory.
class Execute : public testing::Test {
 protected:
  enum Index { kQ, kK, kV, kLengths, kOutput, kLse };

  void build() {
    engine.workspace_bytes = 100;
    engine.alignment = 16;
    engine.on_run = [this](const engines::Execution&) { ++runs; };
    c.options.kv_lengths = c.graph.input({.type = DataType::kInt32, .dims = {2}, .name = "used"});
    c.lse.emplace();
    plan = c.describe().build();
    for (const Tensor tensor : {c.inputs[0], c.inputs[1], c.inputs[2], *c.options.kv_lengths,
                                c.result.output, c.result.lse}) {
      bindings.push_back({tensor, &memory[(1 + bindings.size()) * 40000]});
    }
  }

  [[nodiscard]] float* at(Index index, int floats) const {
    return static_cast<float*>(const_cast<void*>(bindings[index].data)) + floats;
  }

  void run() const { plan->execute(bindings, workspace); }

  void expect_refused(const char* words) {
    const int before = runs;
    EXPECT_REFUSED(run(), words);
    EXPECT_EQ(runs, before);
  }

  ScriptedEngine engine;
  Case c;
  std::optional<Plan> plan;
  Floats memory = Floats(7 * 40000);
  std::vector<Binding> bindings;
  Workspace workspace = {memory.data(), 100};
  int runs = 0;
};

TEST_F(Execute, RefusesWrongBindings) {
  build();
  const std::vector<Binding> good = bindings;
  bindings.erase(bindings.begin() + kLengths);
  expect_refused("kv_lengths (\"used\") is not bound");

  bindings = good;
  bindings.push_back(good[kK]);
  expect_refused("k is bound twice");
  bindings.back().tensor = Graph().input({});
  expect_refused("bindings[6] (id 0) is not a tensor of the graph");
  bindings.back().tensor = c.graph.input({});
  expect_refused("bindings[6] (id 6) is not a tensor of the graph");

  bindings = good;
  bindings[kV].data = at(kV, 1);
  expect_refused("must be aligned to 16 bytes");
  bindings[kV].data = nullptr;
  expect_refused("v is bound to null");
}

TEST_F(Execute, RefusesAWrongWorkspace) {
  build();
  workspace = {memory.data(), 99};
  expect_refused("workspace has 99 bytes; this plan needs 100");
  workspace = {nullptr, 100};
  expect_refused("workspace is null");
  workspace = {&memory[1], 100};
  expect_refused("must be aligned to 16 bytes");
  workspace = {at(kK, -24), 100};
  expect_refused("overlaps k");
  // What lies past the bytes that the plan needs is not touched.
  workspace = {at(kK, -28), 1000};
  run();
  EXPECT_EQ(runs, 1);
}

TEST_F(Execute, RefusesAResultOverAnotherTensor) {
  build();
  const std::vector<Binding> good = bindings;
  bindings[kLengths].data = at(kOutput, 956);
  expect_refused("overlaps kv_lengths");
  bindings = good;
  bindings[kLse].data = at(kOutput, -56);
  expect_refused("overlaps output");
  bindings = good;
  bindings[kOutput].data = bindings[kQ].data;
  expect_refused("overlaps q");

  bindings = good;
  bindings[kLengths].data = at(kOutput, 960);
  bindings[kK].data = bindings[kV].data = bindings[kQ].data;
  run();
  EXPECT_EQ(runs, 1);
}

TEST_F(Execute, AcceptsInterleavedSlicesOfOneBuffer) {
  // The buffer is (batch, token, slice, head, column) = (2, 50, 3, 2, 64).
  c.q = c.k = c.v = {.dims = {2, 2, 50, 64}, .strides = {50 * 384, 64, 384, 1}};
  c.output->strides = c.q.strides;
  build();
  bindings[kK].data = at(kQ, 256);
  bindings[kOutput].data = at(kQ, 128);
  run();
  EXPECT_EQ(runs, 1);
  bindings[kOutput].data = at(kQ, 132);
  expect_refused("overlaps k");
}

TEST_F(Execute, MeasuresARaggedTensorByItsTotalRows) {
  const Tensor offsets = c.graph.input({DataType::kInt32, {3}});
  c.output->ragged = Ragged{offsets, 96, 100};
  build();
  bindings.push_back({offsets, at(kOutput, 100 * 96 - 4)});
  expect_refused("overlaps output's offsets");
  bindings.back().data = at(kOutput, 100 * 96);
  run();
  EXPECT_EQ(runs, 1);
}

TEST(Plan, TakesNullForTensorsWithNoElements) {
  Case c;
  c.k.dims[2] = c.v.dims[2] = 0;
  const Plan plan = c.describe().build();
  const Floats q = random_floats(480, 1);
  Floats output(960, NAN);
  execute(plan, {{c.inputs[0], q.data()},
                 {c.inputs[1], nullptr},
                 {c.inputs[2], nullptr},
                 {c.result.output, output.data()}});
  EXPECT_EQ(output, Floats(960, 0));

  Case none;
  none.q.dims[0] = none.k.dims[0] = none.v.dims[0] = 0;
  const Plan empty = none.describe().build();
  EXPECT_NO_THROW(
      execute(empty, {{none.inputs[0]}, {none.inputs[1]}, {none.inputs[2]}, {none.result.output}}));
}

constexpr std::size_t kElements = 2 * 33 * 8;

/// Self-attention applied `depth` times, whose graph is gone by the time it runs.
struct Chain {
  explicit Chain(int depth, bool wants_output = true) {
    Graph graph;
    input = graph.input({.dims = {1, 2, 33, 8}});
    last = {.output = input, .lse = {}};
    for (int i = 0; i < depth; ++i) last = graph.attention(last.output, input, input);
    if (wants_output) graph.output(last.output);
    graph.output(last.lse);
    plan = graph.build();
  }

  Tensor input;
  AttentionResult last;
  std::optional<Plan> plan;

  [[nodiscard]] Floats output_for(const Floats& values) const {
    Floats output(kElements, NAN);
    Floats lse(2 * 33);
    execute(*plan, {{input, values.data()}, {last.output, output.data()}, {last.lse, lse.data()}});
    return output;
  }
};

TEST(Plan, RunsSeveralOperationsAsIfOneByOne) {
  Case step;
  step.q = step.k = step.v = {.dims = {1, 2, 33, 8}};
  const Plan plan = step.describe().build();
  const Floats values = random_floats(kElements, 2);

  // The deeper graph has more tensors than `execute` keeps on its stack.
  for (const int depth : {2, 70}) {
    Floats expected = values;
    for (int i = 0; i < depth; ++i) {
      const Floats q = expected;
      execute(plan, {{step.inputs[0], q.data()},
                     {step.inputs[1], values.data()},
                     {step.inputs[2], values.data()},
                     {step.result.output, expected.data()}});
    }
    const Chain chain(depth);
    EXPECT_EQ(chain.plan->engines(), std::vector<std::string>(depth, "cpu"));
    EXPECT_EQ(chain.output_for(values), expected);
  }
}

TEST(Plan, GivesLseWithoutTheOutput) {
  const Chain chain(1, false);
  const Floats zeros(kElements);
  Floats lse(2 * 33, NAN);
  execute(*chain.plan, {{chain.input, zeros.data()}, {chain.last.lse, lse.data()}});
  EXPECT_THAT(lse, testing::Each(testing::FloatEq(std::log(33.0F))));
  EXPECT_REFUSED((void)chain.output_for(zeros), "bindings[1] is a result that is not an output");
}

TEST(Plan, IsSharedBetweenThreads) {
  const Chain chain(2);
  std::vector<Floats> expected(8);
  for (int i = 0; i < 8; ++i) expected[i] = chain.output_for(random_floats(kElements, i));
  std::vector<std::jthread> threads(8);
  for (int i = 0; i < 8; ++i) {
    threads[i] = std::jthread([&expected, copy = chain, i] {
      const Floats values = random_floats(kElements, i);
      for (int run = 0; run < 20; ++run) EXPECT_EQ(copy.output_for(values), expected[i]);
    });
  }
}

TEST(Plan, AndGraphSayWhenTheyWereMovedFrom) {
  Case c;
  Graph graph = std::move(c.describe());
  EXPECT_REFUSED(c.graph.validate(), "moved from");
  std::optional<Plan> first = graph.build();
  const Plan second = *std::move(first);
  EXPECT_THAT(second.engines(), ElementsAre("cpu"));
  EXPECT_REFUSED(first->execute({}), "moved from");  // NOLINT(bugprone-use-after-move)
}

}  // namespace
}  // namespace treadle::tests
