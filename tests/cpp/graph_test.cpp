// Validation, shape inference and the overlap arithmetic. No kernel runs.
#include <algorithm>
#include <cmath>
#include <limits>
#include <random>

#include "graph/footprint.h"
#include "support.h"

namespace treadle::tests {
namespace {

using Sizes = std::vector<std::int64_t>;
using enum DataType;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr std::int64_t kHuge = std::numeric_limits<std::int64_t>::max();

Tensor input(Case& c, DataType type, Sizes dims) { return c.graph.input({type, std::move(dims)}); }

/// 40 rows in all.
Ragged packed(Case& c, std::int64_t multiplier) { return {input(c, kInt32, {3}), multiplier, 40}; }

void pack_q(Case& c) {
  c.q.strides = {0, 8, 48, 1};
  c.q.ragged = packed(c, 48);
}

void fill_packed_results(Case& c) {
  c.options.fill_unused_rows = true;
  c.output->ragged = packed(c, 96);
  c.lse = {.ragged = Ragged{c.output->ragged->offsets, 6, 40}};
}

graph::AttentionProblem problem_of(Case& c) {
  const ScriptedEngine engine;
  EXPECT_EQ(c.describe().build().engines().front(), "scripted");
  return engine.problem;
}

TEST(Validation, NamesTheArgumentAndItsValue) {
  struct Mistake {
    const char* words;
    void (*make)(Case&);
  };
  // clang-format off
  const std::vector<Mistake> mistakes = {
    {"q has dims (6, 5, 8); it needs four", [](Case& c) { c.q.dims = {6, 5, 8}; }},
    {"q (\"query\") has type int32", [](Case& c) { c.q.type = kInt32, c.q.name = "query"; }},
    {"type is 99", [](Case& c) { c.q.type = static_cast<DataType>(99); }},
    {"v has type float16 but q has float32", [](Case& c) { c.v.type = kFloat16; }},
    {"k has batch size 1 but q has 2", [](Case& c) { c.k.dims[0] = 1; }},
    {"k has 4 heads but q has 6", [](Case& c) { c.k.dims[1] = 4; }},
    {"v has 12 heads but q has 6", [](Case& c) { c.v.dims[1] = 12; }},
    {"k has dims (2, 0, 7, 8)", [](Case& c) { c.k.dims[1] = 0; }},
    {"k has head size 16 but q has 8", [](Case& c) { c.k.dims[3] = 16; }},
    {"v has length 6 but k has 7", [](Case& c) { c.v.dims[2] = 6; }},
    {"q has dims (2, 6, -5, 8)", [](Case& c) { c.q.dims[2] = -5; }},
    {"each must be below 2^30", [](Case& c) { c.q.dims[2] = 1 << 30; }},
    {"limit of 2^48 bytes", [](Case& c) { c.q.dims = {kHuge, kHuge, kHuge, kHuge}; }},
    {"limit of 2^48 bytes", [](Case& c) { c.q.strides = {kHuge, 40, 8, 1}; }},
    {"q has dims (2, 6, 5, 8) but strides (8, 1)", [](Case& c) { c.q.strides = {8, 1}; }},
    {"q has strides (240, 40, -8, 1)", [](Case& c) { c.q.strides = {240, 40, -8, 1}; }},
    {"an input has rank 9", [](Case& c) { input(c, kBool, Sizes(9, 2)); }},

    {"scale is nan", [](Case& c) { c.options.scale = std::nan(""); }},
    {"scale is -inf", [](Case& c) { c.options.scale = -kInfinity; }},
    {"scale is 1e+39; it must be a finite float32", [](Case& c) { c.options.scale = 1e39; }},
    {"softcap is 0", [](Case& c) { c.options.softcap = 0; }},
    {"softcap is -2", [](Case& c) { c.options.softcap = -2; }},
    {"softcap is inf", [](Case& c) { c.options.softcap = kInfinity; }},
    {"softcap is nan", [](Case& c) { c.options.softcap = std::nan(""); }},
    {"softcap is 1e-50", [](Case& c) { c.options.softcap = 1e-50; }},
    {"window_left is -1", [](Case& c) { c.options.window_left = -1; }},
    {"window_right is -3", [](Case& c) { c.options = {.causal = true, .window_right = -3}; }},
    {"diagonal is 2", [](Case& c) { c.options.diagonal = static_cast<Diagonal>(2); }},

    {"q_lengths has type float32", [](Case& c) { c.options.q_lengths = input(c, kFloat32, {2}); }},
    {"kv_lengths has dims (3)", [](Case& c) { c.options.kv_lengths = input(c, kInt32, {3}); }},
    {"kv_lengths has dims ()", [](Case& c) { c.options.kv_lengths = input(c, kInt32, {}); }},
    {"q_lengths has dims (2, 2)", [](Case& c) { c.options.q_lengths = input(c, kInt64, {2, 2}); }},
    {"bias has dims (2, 3, 5, 7), which do not broadcast to the scores' (2, 6, 5, 7)",
     [](Case& c) { c.options.bias = input(c, kFloat32, {2, 3, 5, 7}); }},
    {"bias has dims (1, 2, 6, 5, 7)",
     [](Case& c) { c.options.bias = input(c, kBool, {1, 2, 6, 5, 7}); }},
    {"bias has type int32", [](Case& c) { c.options.bias = input(c, kInt32, {5, 7}); }},
    {"bias is ragged", [](Case& c) { pack_q(c), c.options.bias = c.graph.input(c.q); }},
    {"alibi_slopes has dims (3, 6)",
     [](Case& c) { c.options.alibi_slopes = input(c, kFloat32, {3, 6}); }},
    {"sinks has dims (2, 6)", [](Case& c) { c.options.sinks = input(c, kFloat32, {2, 6}); }},
    {"sinks has type bool", [](Case& c) { c.options.sinks = input(c, kBool, {6}); }},

    {"q is ragged but has no strides", [](Case& c) { c.q.ragged = packed(c, 48); }},
    {"row stride must be positive", [](Case& c) { pack_q(c), c.q.strides[2] = 0; }},
    {"q has the ragged multiplier 0", [](Case& c) { pack_q(c), c.q.ragged->multiplier = 0; }},
    {"q has total_rows -1", [](Case& c) { pack_q(c), c.q.ragged->total_rows = -1; }},
    {"limit of 2^48 bytes", [](Case& c) { pack_q(c), c.q.ragged->total_rows = kHuge; }},
    {"q's offsets has dims (2); it needs batch + 1 entries",
     [](Case& c) { pack_q(c), c.q.ragged->offsets = input(c, kInt32, {2}); }},

    {"output with dims (2, 6, 5, 16) and strides (480, 0, 16, 1) overlaps itself",
     [](Case& c) { c.output->strides = {480, 0, 16, 1}; }},
    {"overlaps itself", [](Case& c) { c.output->strides = {480, 80, 15, 1}; }},
    // Enough room between heads for one sequence, but not for the whole buffer.
    {"overlaps itself", [](Case& c) { c.lse = {.strides = {0, 5, 1}, .ragged = packed(c, 1)}; }},
    {"lse has dims (2, 6, 5) but strides (5, 1)", [](Case& c) { c.lse = {.strides = {5, 1}}; }},

    {"fill_unused_rows needs the size of output",
     [](Case& c) { fill_packed_results(c), c.output->ragged->total_rows = {}; }},
    {"lse has the multiplier 1; use its row stride, 6",
     [](Case& c) { fill_packed_results(c), c.lse->ragged->multiplier = 1; }},
    {"needs one offset tensor", [](Case& c) { fill_packed_results(c), c.lse->ragged = packed(c, 6); }},
    {"lse has 39 and output has 40",
     [](Case& c) { fill_packed_results(c), c.lse->ragged->total_rows = 39; }},
  };
  // clang-format on
  for (const Mistake& mistake : mistakes) {
    Case c;
    mistake.make(c);
    EXPECT_REFUSED(c.validate(), mistake.words);
  }
}

TEST(Validation, RefusesHandlesThatTheGraphDidNotMake) {
  Case mine;
  Case other;
  Graph& graph = mine.describe();
  other.describe();
  const Tensor q = mine.inputs[0];
  const Tensor foreign = other.inputs[0];
  EXPECT_REFUSED(graph.attention(q, foreign, q), "k (id 0) is not a tensor of this graph");
  EXPECT_REFUSED(graph.attention(q, q, Tensor{}), "v (id -1)");
  EXPECT_REFUSED(graph.attention(q, q, q, {.sinks = Tensor{99, q.graph}}), "sinks (id 99)");
  EXPECT_REFUSED(graph.input({.ragged = Ragged{foreign}}), "ragged.offsets");
  EXPECT_REFUSED(graph.output(other.result.lse), "not a tensor of this graph");
  EXPECT_REFUSED((void)graph.spec(foreign), "not a tensor of this graph");
  EXPECT_REFUSED(graph.output(q), "is an input");
  EXPECT_REFUSED(graph.output(mine.result.output), "is an output already");
  EXPECT_EQ(graph.build().engines().size(), 1) << "a refused call must leave the graph as it was";
}

TEST(Validation, SaysWhichOperationIsWrong) {
  Case c;
  Graph& graph = c.describe();
  graph.attention(c.result.output, c.inputs[1], c.inputs[2]);
  EXPECT_REFUSED(graph.validate(), "operation 1: k has head size 8 but q has 16");
}

TEST(Inference, OutputFollowsTheOrderOfQ) {
  const std::vector<std::pair<Sizes, Sizes>> q_and_output = {
      {{}, {480, 80, 16, 1}},
      {{720, 8, 144, 1}, {480, 16, 96, 1}},  // One of three slices, token-major.
      {{48, 8, 96, 1}, {96, 16, 192, 1}},    // Sequence first.
      {{0, 8, 48, 1}, {480, 16, 96, 1}},     // Broadcast over the batch.
      {{240, 40, 1, 5}, {480, 80, 16, 1}},   // Transposed; the column stays innermost.
  };
  for (const auto& [q_strides, output_strides] : q_and_output) {
    Case c;
    c.q.strides = q_strides;
    c.validate();
    EXPECT_EQ(c.graph.spec(c.result.output).dims, (Sizes{2, 6, 5, 16}));
    EXPECT_EQ(c.graph.spec(c.result.output).strides, output_strides);
  }
}

TEST(Inference, LseIsFloat32UnlessTheInputsAreFloat64) {
  for (const auto& [type, lse_type] : {std::pair{kBFloat16, kFloat32}, {kFloat64, kFloat64}}) {
    Case c;
    c.q.type = c.k.type = c.v.type = type;
    c.validate();
    EXPECT_EQ(c.graph.spec(c.result.output).type, type);
    EXPECT_EQ(c.graph.spec(c.result.lse).type, lse_type);
    EXPECT_EQ(c.graph.spec(c.result.lse).dims, (Sizes{2, 6, 5}));
  }
}

TEST(Inference, FollowsOutputsMarkedAfterAValidation) {
  Case c;
  c.validate();
  const TensorSpec& lse = c.graph.spec(c.result.lse);
  for (int i = 0; i < 100; ++i) input(c, kBool, {1});
  c.graph.output(c.result.lse, {.strides = {30, 1, 6}});
  c.graph.validate();
  EXPECT_EQ(lse.strides, (Sizes{30, 1, 6}));
}

TEST(Problem, ResolvesDefaults) {
  Case c;
  c.options = {.causal = true, .window_left = kHuge, .window_right = 9, .fill_unused_rows = true};
  const auto problem = problem_of(c);
  EXPECT_EQ(problem.scale, 1 / std::sqrt(8.0));
  EXPECT_EQ(problem.window_left, std::nullopt);
  EXPECT_EQ(problem.window_right, 0);
  EXPECT_EQ(problem.diagonal, Diagonal::kBottomRight);
  EXPECT_FALSE(problem.lse.has_value());
  EXPECT_FALSE(problem.fill_unused_rows) << "dense results have no unused rows";
}

TEST(Problem, KeepsZeroApartFromUnset) {
  Case c;
  c.options = {.scale = 0, .window_left = 0};
  const auto problem = problem_of(c);
  EXPECT_EQ(problem.scale, 0);
  EXPECT_EQ(problem.window_left, 0);
  EXPECT_EQ(problem.window_right, std::nullopt);
}

TEST(Problem, NormalisesRanksThatArePaddedWithOnes) {
  Case c;
  pack_q(c);
  c.q.ragged->offsets = input(c, kInt64, {3, 1, 1, 1});
  c.options.q_lengths = c.graph.input({kInt32, {2, 1, 1, 1}, {3, 7, 7, 7}});
  c.options.sinks = c.graph.input({kFloat16, {1, 6, 1, 1}, {7, 2, 7, 7}});
  c.options.alibi_slopes = input(c, kFloat32, {6});
  c.options.bias = input(c, kBool, {1, 7});
  c.lse = {.strides = {30, 1, 6, 1}};
  const auto problem = problem_of(c);
  const auto shape = [](const graph::Operand& of) { return std::pair(of.dims, of.strides); };
  using Shape = std::pair<Sizes, Sizes>;
  EXPECT_EQ(shape(problem.q.ragged->offsets), Shape({3}, {1}));
  EXPECT_EQ(shape(*problem.q_lengths), Shape({2}, {3}));
  EXPECT_EQ(shape(*problem.sinks), Shape({6}, {2}));
  EXPECT_EQ(shape(*problem.alibi_slopes), Shape({1, 6}, {0, 1}));
  EXPECT_EQ(shape(*problem.bias), Shape({1, 1, 1, 7}, {0, 0, 0, 1}));
  EXPECT_EQ(shape(*problem.lse), Shape({2, 6, 5}, {30, 1, 6}));
}

TEST(Problem, IgnoresStridesThatMeanNothing) {
  Case c;
  pack_q(c);
  c.q.dims[2] = 1;
  c.q.strides[0] = kHuge;
  c.k = {.dims = {2, 1, 7, 8}, .strides = {56, -kHuge, 8, 1}};
  fill_packed_results(c);
  const auto problem = problem_of(c);
  EXPECT_EQ(problem.q.strides, (Sizes{0, 8, 48, 1}));
  EXPECT_EQ(problem.k.strides, (Sizes{56, 0, 8, 1}));
  EXPECT_EQ(problem.output.strides, (Sizes{0, 16, 96, 1}));
  EXPECT_TRUE(problem.fill_unused_rows);
}

/// A small random tensor, and the offset of every byte of every element.
struct RandomTensor {
  explicit RandomTensor(std::mt19937& random) {
    const int element_bytes = 1 << (random() % 3);
    Sizes dims(random() % 5);
    Sizes strides(dims.size());
    for (int byte = 0; byte < element_bytes; ++byte) bytes.push_back(byte);
    for (std::size_t i = 0; i < dims.size(); ++i) {
      dims[i] = random() % 30 == 0 ? 0 : 1 + random() % 4;
      strides[i] = random() % (random() % 2 == 0 ? 6 : 40);
      Sizes repeated;
      for (std::int64_t index = 0; index < dims[i]; ++index) {
        for (const auto byte : bytes) repeated.push_back(byte + index * strides[i] * element_bytes);
      }
      bytes = repeated;
    }
    std::ranges::sort(bytes);
    footprint = {element_bytes, dims, strides};
  }

  Sizes bytes;
  graph::Footprint footprint;
};

TEST(Overlap, AgreesWithListingEveryByte) {
  std::mt19937 random(7);
  int clashes = 0;
  int interleaved = 0;
  for (int trial = 0; trial < 20000; ++trial) {
    const RandomTensor a(random);
    const RandomTensor b(random);
    const std::int64_t distance = static_cast<std::int64_t>(random() % 161) - 80;
    const bool shared = std::ranges::any_of(b.bytes, [&](std::int64_t byte) {
      return std::binary_search(a.bytes.begin(), a.bytes.end(), byte + distance);
    });
    ASSERT_EQ(a.footprint.overlaps(b.footprint, distance), shared) << "trial " << trial;
    ASSERT_EQ(a.footprint.overlaps_itself(), std::ranges::adjacent_find(a.bytes) != a.bytes.end())
        << "trial " << trial;
    clashes += shared;
    interleaved += !shared && distance < a.footprint.span() && -distance < b.footprint.span();
  }
  EXPECT_GT(clashes, 1000);
  EXPECT_GT(interleaved, 1000);
}

TEST(Overlap, SeparatesSlicesOfAHugeBuffer) {
  // Rows of 32 query heads, 8 key heads and 8 value heads.
  constexpr std::int64_t kRow = 48 * 128;
  const Sizes strides = {kRow << 20, 128, kRow, 1};
  const graph::Footprint q(2, Sizes{1000, 32, 1 << 20, 128}, strides);
  const graph::Footprint k(2, Sizes{1000, 8, 1 << 20, 128}, strides);
  EXPECT_FALSE(q.overlaps_itself());
  EXPECT_FALSE(q.overlaps(k, 2 * 32 * 128));
  EXPECT_FALSE(q.overlaps(k, 2 * 40 * 128));
  EXPECT_TRUE(q.overlaps(k, 2 * 32 * 128 - 1));
  EXPECT_TRUE(q.overlaps(k, 2 * 40 * 128 + 1));
}

}  // namespace
}  // namespace treadle::tests
