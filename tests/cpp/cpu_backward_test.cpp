// The CPU backward pass against differences of the forward pass, at every width and thread count.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <numeric>
#include <random>
#include <vector>

#include "engines/cpu/target.h"
#include "treadle/treadle.h"

namespace treadle {
namespace {

using std::int64_t;
using Sizes = std::vector<int64_t>;

/// The inputs that have gradients.
enum Input { kQ, kK, kV, kBias, kSinks, kInputs };

template <class T>
using Values = std::array<std::vector<T>, kInputs>;

constexpr int64_t kBatch = 2;

struct Shape {
  int64_t heads, k_heads, v_heads, queries, keys, qk_size, v_size;
  Sizes bias;
};

template <class T>
struct Outcome {
  double loss;
  Values<T> gradients;
};

/// One graph with both passes and every option. Its loss is O . dO + LSE . dLSE.
template <class T>
class Training {
 public:
  explicit Training(const Shape& s)
      : dims_{Sizes{kBatch, s.heads, s.queries, s.qk_size},
              Sizes{kBatch, s.k_heads, s.keys, s.qk_size},
              Sizes{kBatch, s.v_heads, s.keys, s.v_size}, s.bias, Sizes{s.heads}},
        output_dims_{kBatch, s.heads, s.queries, s.v_size},
        lse_dims_{kBatch, s.heads, s.queries},
        q_lengths_{s.queries, s.queries * 2 / 3},
        kv_lengths_{s.keys, s.keys / 2} {
    for (int i = 0; i < kInputs; ++i) inputs[i] = draw(dims_[i]);
    for (T& slope : slopes_) slope /= 100;
  }

  std::vector<T> draw(const Sizes& dims) {
    std::normal_distribution<double> normal;
    std::vector<T> values(std::accumulate(dims.begin(), dims.end(), 1, std::multiplies()));
    // The same values in both types.
    for (T& value : values) value = static_cast<float>(normal(random_));
    return values;
  }

  [[nodiscard]] Outcome<T> run(const Knobs& knobs = {}) const {
    Graph graph;
    std::vector<Binding> bindings;
    const auto bind = [&](DataType type, const Sizes& dims, const void* data) {
      return bindings.emplace_back(Binding{graph.input({type, dims}), data}).tensor;
    };
    const auto receive = [&](Tensor result, std::vector<T>& values, std::size_t size) {
      graph.output(result);
      values.assign(size, NAN);
      bindings.push_back({result, values.data()});
    };
    std::array<Tensor, kInputs> in;
    for (int i = 0; i < kInputs; ++i) in[i] = bind(kType, dims_[i], inputs[i].data());
    const AttentionOptions options = {
        .diagonal = Diagonal::kBottomRight,
        .window_left = 150,
        .window_right = 2,
        .softcap = 3,
        .q_lengths = bind(DataType::kInt64, {kBatch}, q_lengths_.data()),
        .kv_lengths = bind(DataType::kInt64, {kBatch}, kv_lengths_.data()),
        .bias = in[kBias],
        .alibi_slopes = bind(kType, dims_[kSinks], slopes_.data()),
        .sinks = in[kSinks],
        .dropout = Dropout{0.25, bind(DataType::kInt64, {}, &kSeed),
                           bind(DataType::kInt32, {1}, &kOffset)}};
    const AttentionResult result = graph.attention(in[kQ], in[kK], in[kV], options);
    const AttentionGradients out =
        graph.attention_backward({in[kQ], in[kK], in[kV], result.output, result.lse,
                                  bind(kType, output_dims_, output_gradient_.data()),
                                  bind(kType, lse_dims_, lse_gradient_.data())},
                                 options);

    Outcome<T> outcome = {};
    std::vector<T> output;
    std::vector<T> lse;
    receive(result.output, output, output_gradient_.size());
    receive(result.lse, lse, lse_gradient_.size());
    const std::array gradients = {out.q, out.k, out.v, out.bias.value(), out.sinks.value()};
    for (int i = 0; i < kInputs; ++i) receive(gradients[i], outcome.gradients[i], inputs[i].size());

    const Plan plan = graph.build({.engine = "cpu", .knobs = knobs});
    std::vector<std::byte> workspace(plan.workspace_bytes(), std::byte{0xFF});
    plan.execute(bindings, {workspace.data(), workspace.size()});
    std::ranges::replace(lse, -std::numeric_limits<T>::infinity(), 0);
    outcome.loss = dot(output, output_gradient_) + dot(lse, lse_gradient_);
    return outcome;
  }

  /// The loss's derivative in one direction, by central differences.
  double slope(int input, const std::vector<T>& direction) {
    constexpr double kStep = 1e-5;
    const std::vector<T> centre = inputs[input];
    const auto loss_at = [&](double step) {
      for (std::size_t i = 0; i < centre.size(); ++i)
        inputs[input][i] = centre[i] + step * direction[i];
      return run().loss;
    };
    const double rise = loss_at(kStep) - loss_at(-kStep);
    inputs[input] = centre;
    return rise / (2 * kStep);
  }

  static double dot(const std::vector<T>& a, const std::vector<T>& b) {
    return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
  }

  Values<T> inputs;

 private:
  static constexpr DataType kType = sizeof(T) == 4 ? DataType::kFloat32 : DataType::kFloat64;
  static constexpr int64_t kSeed = -7;
  static constexpr std::int32_t kOffset = 12;

  std::array<Sizes, kInputs> dims_;
  Sizes output_dims_, lse_dims_, q_lengths_, kv_lengths_;
  std::mt19937 random_{1};
  std::vector<T> slopes_ = draw(dims_[kSinks]);
  std::vector<T> output_gradient_ = draw(output_dims_);
  std::vector<T> lse_gradient_ = draw(lse_dims_);
};

/// Several blocks, chunks and tasks; more queries than keys; and one query.
std::vector<Shape> large_shapes() {
  return {{4, 2, 1, 141, 530, 40, 72, {141, 530}},
          {1, 1, 1, 500, 200, 16, 3, {kBatch, 1, 1, 200}},
          {6, 2, 3, 1, 300, 70, 16, {6, 1, 1}}};
}

TEST(CpuBackward, EveryElementMatchesFiniteDifferences) {
  Training<double> training({6, 2, 3, 5, 7, 3, 2, {6, 5, 7}});
  const Values<double> gradients = training.run().gradients;
  for (int input = 0; input < kInputs; ++input) {
    for (std::size_t i = 0; i < gradients[input].size(); ++i) {
      std::vector<double> direction(gradients[input].size());
      direction[i] = 1;
      ASSERT_NEAR(gradients[input][i], training.slope(input, direction), 1e-8)
          << "input " << input << ", element " << i;
    }
  }
}

void expect_slope(Training<double>& training, int input, const std::vector<double>& gradient) {
  const std::vector<double> direction = training.draw({std::ssize(gradient)});
  EXPECT_NEAR(Training<double>::dot(gradient, direction), training.slope(input, direction), 1e-6)
      << "input " << input;
}

TEST(CpuBackward, MatchesFiniteDifferencesAcrossBlocksAndTasks) {
  for (const Shape& shape : large_shapes()) {
    Training<double> training(shape);
    const Values<double> gradients = training.run().gradients;
    for (int input = 0; input < kInputs; ++input) expect_slope(training, input, gradients[input]);
  }
}

TEST(CpuBackward, SumsTheBiasGradientOverAnyBroadcastDims) {
  for (int broadcast = 0; broadcast < 16; ++broadcast) {
    SCOPED_TRACE(broadcast);
    Shape shape = {2, 1, 1, 250, 140, 4, 4, {kBatch, 2, 250, 140}};
    for (int dim = 0; dim < 4; ++dim) {
      if ((broadcast >> dim & 1) != 0) shape.bias[dim] = 1;
    }
    Training<double> training(shape);
    expect_slope(training, kBias, training.run().gradients[kBias]);
  }
}

template <class T>
void expect_near(const Values<T>& actual, const Values<double>& expected, double tolerance) {
  for (int input = 0; input < kInputs; ++input) {
    for (std::size_t i = 0; i < expected[input].size(); ++i) {
      ASSERT_NEAR(actual[input][i], expected[input][i],
                  tolerance * (1 + std::abs(expected[input][i])))
          << "input " << input << ", element " << i;
    }
  }
}

TEST(CpuBackward, AgreesAtEveryVectorWidthAndInFloat) {
  for (const Shape& shape : large_shapes()) {
    const Training<double> wide(shape);
    const Training<float> narrow(shape);
    const Values<double> expected = wide.run().gradients;
    for (int bytes = 16; bytes <= engines::cpu::widest_vector_bytes(); bytes *= 2) {
      SCOPED_TRACE(bytes);
      expect_near(wide.run({{"vector_bytes", bytes}}).gradients, expected, 1e-13);
      expect_near(narrow.run({{"vector_bytes", bytes}}).gradients, expected, 5e-5);
    }
  }
}

TEST(CpuBackward, GivesTheSameBitsOnAnyNumberOfThreads) {
  for (const Shape& shape : large_shapes()) {
    const Training<float> training(shape);
    const Values<float> alone = training.run({{"threads", 1}}).gradients;
    for (const int threads : {2, 3, 8}) {
      const Values<float> shared = training.run({{"threads", threads}}).gradients;
      for (int i = 0; i < kInputs; ++i) {
        EXPECT_EQ(std::memcmp(shared[i].data(), alone[i].data(), alone[i].size() * sizeof(float)),
                  0)
            << threads << " threads, input " << i;
      }
    }
  }
}

TEST(CpuBackward, RowsWithAnInfiniteLseGiveZeros) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  for (const float sink : {-kInfinity, kInfinity}) {
    Training<float> training({1, 1, 1, 9, 20, 8, 8, {20}});
    training.inputs[kSinks] = {sink};
    if (sink < 0) std::ranges::fill(training.inputs[kBias], -kInfinity);
    for (const std::vector<float>& gradient : training.run().gradients) {
      EXPECT_EQ(gradient, std::vector<float>(gradient.size()));
    }
  }
}

TEST(CpuBackward, ABiasOfTheLowestFloatGivesFiniteGradients) {
  Training<float> training({1, 1, 1, 9, 20, 8, 8, {20}});
  training.inputs[kSinks] = {-std::numeric_limits<float>::infinity()};
  std::ranges::fill(training.inputs[kBias], std::numeric_limits<float>::lowest());
  for (const std::vector<float>& gradient : training.run().gradients) {
    EXPECT_TRUE(std::ranges::all_of(gradient, [](float value) { return std::isfinite(value); }));
  }
}

}  // namespace
}  // namespace treadle
