// What the Python suite cannot reach: every vector width and thread count of the CPU engine.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <numeric>
#include <random>
#include <vector>

#include "engines/cpu/target.h"
#include "treadle/treadle.h"

namespace treadle {
namespace {

using std::int64_t;

void execute(Graph& graph, const Knobs& knobs, const std::vector<Binding>& bindings) {
  const Plan plan = graph.build({.engine = "cpu", .knobs = knobs});
  std::vector<std::byte> workspace(plan.workspace_bytes(), std::byte{0xFF});
  plan.execute(bindings, {workspace.data(), workspace.size()});
}

struct Shape {
  int64_t heads, kv_heads, queries, keys, qk_size, v_size;
};

template <class T>
struct Results {
  std::vector<T> output, lse;
};

/// Bottom-right causal attention with a window, a soft cap, a bias, ALiBi and sinks.
template <class T>
class Example {
 public:
  explicit Example(Shape shape) : s_(shape) {}

  [[nodiscard]] Results<T> run(const Knobs& knobs) const {
    Graph graph;
    std::vector<Binding> bindings;
    const auto input = [&](const std::vector<T>& data, const std::vector<int64_t>& dims) {
      const DataType type = sizeof(T) == 4 ? DataType::kFloat32 : DataType::kFloat64;
      bindings.push_back({graph.input({.type = type, .dims = dims}), data.data()});
      return bindings.back().tensor;
    };
    const AttentionResult result =
        graph.attention(input(q_, {1, s_.heads, s_.queries, s_.qk_size}),
                        input(k_, {1, s_.kv_heads, s_.keys, s_.qk_size}),
                        input(v_, {1, s_.kv_heads, s_.keys, s_.v_size}),
                        {.causal = true,
                         .diagonal = Diagonal::kBottomRight,
                         .window_left = kWindow,
                         .softcap = kCap,
                         .bias = input(bias_, {1, 1, s_.queries, s_.keys}),
                         .alibi_slopes = input(slopes_, {s_.heads}),
                         .sinks = input(sinks_, {s_.heads})});
    graph.output(result.output);
    graph.output(result.lse);
    Results<T> results = {std::vector<T>(s_.heads * s_.queries * s_.v_size, NAN),
                          std::vector<T>(s_.heads * s_.queries, NAN)};
    bindings.push_back({result.output, results.output.data()});
    bindings.push_back({result.lse, results.lse.data()});
    execute(graph, knobs, bindings);
    return results;
  }

  [[nodiscard]] Results<double> reference() const {
    Results<double> results;
    for (int64_t row = 0; row < s_.heads * s_.queries; ++row) {
      const int64_t head = row / s_.queries;
      const int64_t query = row % s_.queries;
      const int64_t diagonal = query + s_.keys - s_.queries;
      std::vector<double> output(s_.v_size);
      double sum = std::exp(double{sinks_[head]});
      for (int64_t key = std::max<int64_t>(diagonal - kWindow, 0); key <= diagonal; ++key) {
        const int64_t kv_row = head / (s_.heads / s_.kv_heads) * s_.keys + key;
        const T* q = &q_[row * s_.qk_size];
        const double dot = std::inner_product(q, q + s_.qk_size, &k_[kv_row * s_.qk_size], 0.0);
        const double weight =
            std::exp(kCap * std::tanh(dot / std::sqrt(s_.qk_size) / kCap) +
                     bias_[query * s_.keys + key] - slopes_[head] * double(diagonal - key));
        sum += weight;
        for (int64_t i = 0; i < s_.v_size; ++i) output[i] += weight * v_[kv_row * s_.v_size + i];
      }
      for (const double value : output) results.output.push_back(value / sum);
      results.lse.push_back(std::log(sum));
    }
    return results;
  }

 private:
  static constexpr int64_t kWindow = 150;
  static constexpr double kCap = 3;

  std::vector<T> draw(int64_t count, T deviation = 1) {
    std::normal_distribution<T> normal(0, deviation);
    std::vector<T> values(count);
    for (T& value : values) value = normal(random_);
    return values;
  }

  Shape s_;
  std::mt19937 random_{1};
  std::vector<T> q_ = draw(s_.heads * s_.queries * s_.qk_size);
  std::vector<T> k_ = draw(s_.kv_heads * s_.keys * s_.qk_size);
  std::vector<T> v_ = draw(s_.kv_heads * s_.keys * s_.v_size);
  std::vector<T> bias_ = draw(s_.queries * s_.keys);
  std::vector<T> slopes_ = draw(s_.heads, static_cast<T>(0.01));
  std::vector<T> sinks_ = draw(s_.heads);
};

template <class T>
void expect_reference(Shape shape, const Knobs& knobs, double tolerance) {
  const Example<T> example(shape);
  const Results<T> actual = example.run(knobs);
  const Results<double> expected = example.reference();
  for (std::size_t i = 0; i < expected.output.size(); ++i) {
    ASSERT_NEAR(actual.output[i], expected.output[i], tolerance) << "output " << i;
  }
  for (std::size_t i = 0; i < expected.lse.size(); ++i) {
    ASSERT_NEAR(actual.lse[i], expected.lse[i], tolerance) << "lse " << i;
  }
}

template <class T>
bool same_bits(const std::vector<T>& a, const std::vector<T>& b) {
  return a.size() == b.size() && std::memcmp(a.data(), b.data(), a.size() * sizeof(T)) == 0;
}

class CpuVectorWidth : public testing::TestWithParam<int> {
 protected:
  void SetUp() override {
    if (GetParam() > engines::cpu::widest_vector_bytes()) GTEST_SKIP() << "not on this processor";
  }

  [[nodiscard]] static Knobs knobs(int threads = 1) {
    return {{"vector_bytes", GetParam()}, {"threads", threads}};
  }

  /// The mean of the rows of `values`, which is what attention gives when Q is 0.
  static std::vector<std::uint16_t> mean(DataType type, const std::vector<std::uint16_t>& values,
                                         int64_t rows) {
    const int64_t columns = std::ssize(values) / rows;
    Graph graph;
    const Tensor q = graph.input({.type = type, .dims = {1, 1, 1, 1}});
    const Tensor k = graph.input({.type = type, .dims = {1, 1, rows, 1}});
    const Tensor v = graph.input({.type = type, .dims = {1, 1, rows, columns}});
    const Tensor output = graph.attention(q, k, v).output;
    graph.output(output);
    const std::vector<std::uint16_t> zeros(rows);
    std::vector<std::uint16_t> result(columns);
    execute(graph, knobs(),
            {{q, zeros.data()}, {k, zeros.data()}, {v, values.data()}, {output, result.data()}});
    return result;
  }
};

TEST_P(CpuVectorWidth, MatchesTheReferenceAcrossBlocksAndTasks) {
  for (const Shape shape :
       {Shape{4, 2, 141, 300, 40, 72}, Shape{1, 1, 270, 200, 16, 3}, Shape{2, 2, 1, 260, 32, 80}}) {
    expect_reference<float>(shape, knobs(), 1e-5);
    expect_reference<double>(shape, knobs(), 1e-13);
  }
}

TEST_P(CpuVectorWidth, MatchesTheReferenceOnEveryPartialTile) {
  for (int64_t queries = 1; queries <= 7; ++queries) {
    for (int64_t size = 1; size <= 66; size += 5) {
      expect_reference<float>({1, 1, queries, size, size, size}, knobs(), 1e-5);
      expect_reference<double>({1, 1, queries, size, size, size}, knobs(), 1e-13);
    }
  }
}

TEST_P(CpuVectorWidth, GivesTheSameBitsOnAnyNumberOfThreads) {
  for (const Shape shape : {Shape{2, 1, 150, 300, 24, 48}, Shape{32, 1, 1, 400, 64, 64}}) {
    const Example<float> example(shape);
    const Results<float> alone = example.run(knobs(1));
    for (const int threads : {2, 3, 8}) {
      const Results<float> shared = example.run(knobs(threads));
      EXPECT_TRUE(same_bits(shared.output, alone.output)) << threads;
      EXPECT_TRUE(same_bits(shared.lse, alone.lse)) << threads;
    }
  }
}

constexpr std::uint16_t infinity_bits(DataType type) {
  return type == DataType::kFloat16 ? 0x7C00 : 0x7F80;
}

TEST_P(CpuVectorWidth, CarriesEverySixteenBitValueThrough) {
  std::vector<std::uint16_t> values(1 << 16);
  std::iota(values.begin(), values.end(), 0);
  for (const DataType type : {DataType::kFloat16, DataType::kBFloat16}) {
    const std::vector<std::uint16_t> result = mean(type, values, 1);
    for (const std::uint16_t bits : values) {
      if ((bits & 0x7FFF) > infinity_bits(type)) {
        ASSERT_GT(result[bits] & 0x7FFF, infinity_bits(type)) << "NaN " << bits;
      } else {
        ASSERT_EQ(result[bits], bits == 0x8000 ? 0 : bits);  // A sum that starts at +0 loses -0.
      }
    }
  }
}

TEST_P(CpuVectorWidth, RoundsSixteenBitResultsToNearestEven) {
  for (const DataType type : {DataType::kFloat16, DataType::kBFloat16}) {
    // Four of the largest bfloat16 values would overflow their float sum.
    const int count = type == DataType::kFloat16 ? 0x7BFF : 0x7E00;
    for (int quarters = 1; quarters <= 3; ++quarters) {
      std::vector<std::uint16_t> values;
      for (int row = 0; row < 4; ++row) {
        for (int bits = 0; bits < count; ++bits) values.push_back(bits + (row < quarters ? 1 : 0));
      }
      const std::vector<std::uint16_t> result = mean(type, values, 4);
      for (int bits = 0; bits < count; ++bits) {
        const bool up = quarters == 3 || (quarters == 2 && bits % 2 == 1);
        ASSERT_EQ(result[bits], bits + (up ? 1 : 0)) << name_of(type) << " " << quarters;
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Bytes, CpuVectorWidth, testing::Values(16, 32, 64),
                         testing::PrintToStringParamName());

TEST(CpuEngine, RoundsWeightsToNvfp4WhenTheRowMaximumStandsInForLse) {
  constexpr int64_t kKeys = 48;
  Graph graph;
  const Tensor q = graph.input({.type = DataType::kBFloat16, .dims = {1, 1, 1, 1}});
  const Tensor k = graph.input({.type = DataType::kBFloat16, .dims = {1, 1, kKeys, 1}});
  const Tensor v = graph.input({.type = DataType::kBFloat16, .dims = {1, 1, kKeys, 1}});
  const AttentionResult result = graph.attention(q, k, v, {.simulate_nvfp4 = true});
  const Tensor max = graph.softmax_terms(result).max;
  graph.output(result.output);
  graph.output(max);
  const std::vector<std::uint16_t> zeros(kKeys);
  const std::vector<std::uint16_t> sixes(kKeys, 0x40C0);
  std::uint16_t output = 0;
  float largest = NAN;
  const Plan plan = graph.build({});
  std::vector<std::byte> workspace(plan.workspace_bytes(), std::byte{0xFF});
  const std::vector<Binding> bindings = {{q, zeros.data()},
                                         {k, zeros.data()},
                                         {v, sixes.data()},
                                         {result.output, &output},
                                         {max, &largest}};
  plan.execute(bindings, {workspace.data(), workspace.size()});
  // Each weight of 1 / 48 becomes 6 / 256, so the output is 6.75.
  EXPECT_EQ(output, 0x40D8);
  EXPECT_EQ(largest, 0);
}

TEST(CpuEngine, RejectsBadKnobs) {
  const Example<float> example({1, 1, 1, 1, 1, 1});
  for (const Knobs& knobs : {Knobs{{"stages", 2}}, Knobs{{"threads", 0}}, Knobs{{"threads", 5000}},
                             Knobs{{"vector_bytes", 24}}, Knobs{{"vector_bytes", 128}}}) {
    EXPECT_THROW(static_cast<void>(example.run(knobs)), InvalidArgument) << knobs.begin()->first;
  }
}

}  // namespace
}  // namespace treadle
