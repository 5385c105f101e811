// What only the C++ API can say of a score function.
#include <cmath>

#include "support.h"

namespace treadle::tests {
namespace {

using enum Pointwise;

// With Q = 1, each score is its key, and O is the mean of V under the weights.
TEST(ScoreFunction, ReadsHostScalarsAtEachExecutionAndResultsOfOtherOperations) {
  Graph graph;
  const Tensor q = graph.input({.dims = {1, 1, 1, 1}});
  const Tensor k = graph.input({.dims = {1, 1, 3, 1}});
  const Tensor cap = graph.host_scalar(DataType::kFloat32);
  const Tensor ratio = graph.pointwise(kMul, {graph.score(), graph.pointwise(kReciprocal, {cap})});
  const Tensor capped = graph.pointwise(kMul, {graph.pointwise(kTanh, {ratio}), cap});
  const Tensor squares = graph.transpose(graph.pointwise(kMul, {k, k}), {0, 1, 3, 2});
  const Tensor term = graph.pointwise(kSub, {squares, graph.index(capped, -1)});
  const Tensor output =
      graph.attention(q, k, k, {.score_function = {{graph.pointwise(kAdd, {capped, term})}}})
          .output;
  graph.output(output);
  const Plan plan = graph.build();
  EXPECT_EQ(plan.engines().size(), 2);

  const float one = 1;
  const std::vector<float> keys = {-1, 0.5, 1.5};
  std::vector<double> workspace(plan.workspace_bytes());
  for (const float value : {0.7F, 4.0F}) {
    float result = 0;
    plan.execute({{q, &one}, {k, keys.data()}, {cap, &value}, {output, &result}},
                 {workspace.data(), plan.workspace_bytes()});
    double sum = 0;
    double weights = 0;
    for (int j = 0; j < 3; ++j) {
      const double key = keys[j];
      const double weight = std::exp(value * std::tanh(key / value) + key * key - j);
      sum += weight * key;
      weights += weight;
    }
    EXPECT_NEAR(result, sum / weights, 1e-6);
  }
}

TEST(ScoreFunction, TakesInThePointwiseOperationsOnItsTensors) {
  Case c;
  const Tensor same =
      c.graph.pointwise(kEqual, {c.graph.input({.dims = {5, 1}}), c.graph.input({.dims = {7}})});
  c.options.score_function = {c.graph.pointwise(kMul, {c.graph.score(), same})};
  EXPECT_EQ(c.describe().build().engines().size(), 1);
}

TEST(ScoreFunction, HasNoMemory) {
  Case c;
  const Tensor value = c.graph.pointwise(kExp, {c.graph.score()});
  const char* const words = "depends on the scores";
  EXPECT_REFUSED(c.graph.output(value), words);
  EXPECT_REFUSED(c.graph.reduce(Reduction::kSum, value, {3}), words);
  EXPECT_REFUSED(c.graph.transpose(value, {0, 1, 3, 2}), words);
  c.options.bias = value;
  EXPECT_REFUSED(c.describe(), words);
}

TEST(ScoreFunction, IsChecked) {
  const auto validate = [](const auto& make) {
    Case c;
    c.options.score_function = ScoreFunction{make(c.graph)};
    c.validate();
  };
  EXPECT_REFUSED(validate([](Graph& g) { return g.score_gradient(); }), "only its gradient may");
  EXPECT_REFUSED(validate([](Graph& g) { return g.pointwise(kAdd, {g.score()}); }), "it takes 2");
  EXPECT_REFUSED(validate([](Graph& g) { return g.index(g.score(), 4); }), "axes 0 to 3");
  EXPECT_REFUSED(validate([](Graph&) { return Graph().score(); }), "score_function.result");
  EXPECT_REFUSED(validate([](Graph& g) { return g.input({.dims = {7, 5}}); }), "do not broadcast");
}

}  // namespace
}  // namespace treadle::tests
