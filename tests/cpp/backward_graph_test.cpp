// Validation and inference of the backward pass and of dropout.
#include <cmath>

#include "support.h"

namespace treadle::tests {
namespace {

using Sizes = std::vector<std::int64_t>;
using enum DataType;

/// Like Case, for a graph of one backward pass.
struct Backward {
  Graph graph;
  TensorSpec q = {.dims = {2, 6, 5, 8}};
  TensorSpec k = {.dims = {2, 3, 7, 8}};
  TensorSpec v = {.dims = {2, 2, 7, 16}};
  TensorSpec output = {.dims = {2, 6, 5, 16}};
  TensorSpec output_gradient = output;
  TensorSpec lse = {.dims = {2, 6, 5}};
  TensorSpec lse_gradient = lse;
  AttentionOptions options;
  OutputLayout k_gradient;
  std::optional<OutputLayout> bias_gradient;

  AttentionGradients result;

  Tensor input(DataType type, Sizes dims) { return graph.input({type, std::move(dims)}); }
  Ragged packed(std::int64_t multiplier) { return {input(kInt32, {3}), multiplier, 9}; }
  void drop(double probability) {
    options.dropout = {probability, input(kInt64, {}), input(kInt32, {1})};
  }

  Graph& describe() {
    result = graph.attention_backward(
        {graph.input(q), graph.input(k), graph.input(v), graph.input(output), graph.input(lse),
         graph.input(output_gradient), graph.input(lse_gradient)},
        options);
    graph.output(result.k, k_gradient);
    if (bias_gradient) graph.output(result.bias.value(), *bias_gradient);
    return graph;
  }
};

TEST(BackwardValidation, NamesTheArgumentAndItsValue) {
  struct Mistake {
    const char* words;
    void (*make)(Backward&);
  };
  // clang-format off
  const std::vector<Mistake> mistakes = {
    {"k has 4 heads but q has 6", [](Backward& b) { b.k.dims[1] = 4; }},
    {"window_left is -1", [](Backward& b) { b.options.window_left = -1; }},
    {"output has type float16; it must be float32", [](Backward& b) { b.output.type = kFloat16; }},
    {"output has dims (2, 6, 5, 8); it needs (2, 6, 5, 16)",
     [](Backward& b) { b.output.dims[3] = 8; }},
    {"output_gradient has dims (); it needs", [](Backward& b) { b.output_gradient.dims = {}; }},
    {"lse has type float64; it must be float32", [](Backward& b) { b.lse.type = kFloat64; }},
    {"lse has dims (2, 6, 5, 2); it needs (2, 6, 5)", [](Backward& b) { b.lse.dims.push_back(2); }},
    {"lse_gradient has dims (1, 6, 5)", [](Backward& b) { b.lse_gradient.dims[0] = 1; }},
    {"k_gradient with dims (2, 3, 7, 8) and strides (56, 0, 8, 1) overlaps itself",
     [](Backward& b) { b.k_gradient.strides = {56, 0, 8, 1}; }},
    {"bias_gradient is ragged",
     [](Backward& b) {
       b.options.bias = b.input(kFloat32, {5, 7});
       b.bias_gradient = {.ragged = b.packed(7)};
     }},
    {"fill_unused_rows needs offsets that count tokens, but k_gradient",
     [](Backward& b) { b.options.fill_unused_rows = true, b.k_gradient.ragged = b.packed(1); }},

    {"dropout is 1; the probability must be", [](Backward& b) { b.drop(1); }},
    {"dropout is -0.5", [](Backward& b) { b.drop(-0.5); }},
    {"dropout is nan", [](Backward& b) { b.drop(std::nan("")); }},
    {"dropout's seed (id -1)", [](Backward& b) { b.options.dropout = {0.5, {}, {}}; }},
    {"dropout's seed has type float32",
     [](Backward& b) { b.drop(0.5), b.options.dropout->seed = b.input(kFloat32, {1}); }},
    {"dropout's offset has dims (2); it needs one element",
     [](Backward& b) { b.drop(0.5), b.options.dropout->offset = b.input(kInt64, {2}); }},
  };
  // clang-format on
  for (const Mistake& mistake : mistakes) {
    Backward b;
    mistake.make(b);
    EXPECT_REFUSED(b.describe().validate(), mistake.words);
  }
}

TEST(BackwardValidation, TakesABroadcastGradientAndAnLseOfFourDims) {
  Backward b;
  b.output_gradient.strides = {0, 0, 0, 0};
  b.lse.dims.push_back(1);
  EXPECT_THAT(b.describe().build().engines(), testing::ElementsAre("cpu"));
}

TEST(BackwardValidation, RefusesAPassWhoseGradientsAreAllUnused) {
  Case c;
  Graph& graph = c.describe();
  graph.attention_backward(
      {c.inputs[0], c.inputs[1], c.inputs[2], c.result.output, c.result.lse, c.result.output});
  EXPECT_REFUSED((void)graph.build(), "no result of operation 1 is used");
}

TEST(BackwardValidation, SaysWhichPassNoEngineServes) {
  Backward b;
  EXPECT_THAT(thrown_by([&] { (void)b.describe().build({.engine = "sm90"}); }),
              HasSubstr("Unsupported: no engine serves this attention backward on the CPU"));
}

TEST(BackwardInference, GradientsFollowTheirInputs) {
  Backward b;
  b.q.strides = {720, 8, 144, 1};
  b.k.strides = {0, 8, 24, 1};
  b.k.ragged = b.packed(24);
  b.options.bias = b.input(kBFloat16, {6, 1, 7});
  b.options.sinks = b.input(kFloat64, {1, 6, 1, 1});
  b.describe().validate();
  EXPECT_EQ(b.graph.spec(b.result.q).strides, (Sizes{240, 8, 48, 1}));
  EXPECT_EQ(b.graph.spec(b.result.k).strides, (Sizes{168, 8, 24, 1}));
  EXPECT_FALSE(b.graph.spec(b.result.k).ragged);
  EXPECT_EQ(b.graph.spec(b.result.v).dims, b.v.dims);
  EXPECT_EQ(b.graph.spec(b.result.bias.value()).dims, (Sizes{6, 1, 7}));
  EXPECT_EQ(b.graph.spec(b.result.bias.value()).type, kBFloat16);
  EXPECT_EQ(b.graph.spec(b.result.sinks.value()).dims, (Sizes{1, 6, 1, 1}));
}

TEST(BackwardInference, AMaskHasNoGradient) {
  Backward b;
  b.options.bias = b.input(kBool, {5, 7});
  b.describe();
  EXPECT_FALSE(b.result.bias);
  EXPECT_FALSE(b.result.sinks);
}

TEST(BackwardInference, UnusedGradientsOfPackedInputsStayPacked) {
  const auto workspace = [](std::int64_t longest) {
    Backward b;
    for (TensorSpec* spec : {&b.q, &b.output, &b.output_gradient, &b.lse, &b.lse_gradient})
      spec->dims[2] = longest;
    b.q.strides = {0, 8, 48, 1};
    b.q.ragged = b.packed(48);
    return b.describe().build({.knobs = {{"threads", 1}}}).workspace_bytes();
  };
  EXPECT_EQ(workspace(1000), workspace(100000));
}

TEST(Dropout, AProbabilityOfZeroIsNoneAndNeedsNoSeed) {
  const ScriptedEngine engine;
  Case c;
  c.options.dropout = Dropout{};
  (void)c.describe().build();
  EXPECT_FALSE(engine.problem.dropout);
}

TEST(Dropout, TheForwardPassRefusesAProbabilityOfOne) {
  Case c;
  const Tensor number = c.graph.input({kInt64, {1}});
  c.options.dropout = {1, number, number};
  EXPECT_REFUSED(c.validate(), "dropout is 1");
}

}  // namespace
}  // namespace treadle::tests
