// Causal attention with grouped heads on the CPU, checked against the definition.
#include <treadle/treadle.h>

#include <cmath>
#include <cstddef>
#include <cstdio>
#include <random>
#include <vector>

namespace {

constexpr int kHeads = 4;
constexpr int kKvHeads = 2;
constexpr int kLength = 100;
constexpr int kSize = 32;

std::vector<float> random_values(int count, std::mt19937& generator) {
  std::normal_distribution<float> normal;
  std::vector<float> values(count);
  for (float& value : values) value = normal(generator);
  return values;
}

/// One row of the result, from its query and the first `keys` rows of K and V.
std::vector<double> reference_row(const float* query, const float* k, const float* v, int keys) {
  std::vector<double> row(kSize);
  double total = 0;
  for (int key = 0; key < keys; ++key) {
    double score = 0;
    for (int x = 0; x < kSize; ++x) score += double{query[x]} * k[key * kSize + x];
    const double weight = std::exp(score / std::sqrt(kSize));
    for (int x = 0; x < kSize; ++x) row[x] += weight * v[key * kSize + x];
    total += weight;
  }
  for (double& value : row) value /= total;
  return row;
}

}  // namespace

int main() try {
  // Describe the computation. Dims are (batch, heads, length, size), and row-major by default.
  treadle::Graph graph;
  const auto type = treadle::DataType::kFloat32;
  const treadle::Tensor q = graph.input({type, {1, kHeads, kLength, kSize}});
  const treadle::Tensor k = graph.input({type, {1, kKvHeads, kLength, kSize}});
  const treadle::Tensor v = graph.input({type, {1, kKvHeads, kLength, kSize}});
  treadle::AttentionOptions options;
  options.causal = true;
  const treadle::Tensor output = graph.attention(q, k, v, options).output;
  graph.output(output);

  // Build once, then execute as often as needed.
  const treadle::Plan plan = graph.build({treadle::Device::cpu()});

  std::mt19937 generator(1);
  const std::vector<float> q_data = random_values(kHeads * kLength * kSize, generator);
  const std::vector<float> k_data = random_values(kKvHeads * kLength * kSize, generator);
  const std::vector<float> v_data = random_values(kKvHeads * kLength * kSize, generator);
  std::vector<float> result(q_data.size());
  std::vector<std::byte> workspace(plan.workspace_bytes());
  plan.execute(
      {{q, q_data.data()}, {k, k_data.data()}, {v, v_data.data()}, {output, result.data()}},
      {workspace.data(), workspace.size()});

  int wrong = 0;
  for (int head = 0; head < kHeads; ++head) {
    const int kv_start = head / (kHeads / kKvHeads) * kLength * kSize;
    for (int row = 0; row < kLength; ++row) {
      const int start = (head * kLength + row) * kSize;
      const auto expected =
          reference_row(&q_data[start], &k_data[kv_start], &v_data[kv_start], row + 1);
      for (int x = 0; x < kSize; ++x) {
        if (!(std::abs(result[start + x] - expected[x]) < 1e-5)) ++wrong;
      }
    }
  }
  std::printf("Treadle %s, engine %s: %d of %zu values differ from the definition\n",
              treadle::version(), plan.engines().front().c_str(), wrong, result.size());
  return wrong == 0 ? 0 : 1;
} catch (const treadle::Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
