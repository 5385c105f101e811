// Layouts that only the C++ API can describe, through both passes of the sm90 engine, or of sm80
// where that declines the device. The reference is the cpu engine on dense float32 tensors, so it
// shares no reading of offsets with them.
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <deque>
#include <random>
#include <set>

#include "../tile/harness.h"
#include "engines/hopper.h"
#include "treadle/treadle.h"

namespace treadle::tests {
namespace {

using std::int64_t;
using tile::Buffer;

enum Role { kQ, kK, kV, kOutput, kLse, kOutputGradient, kDq, kDk, kDv, kRoles };
constexpr std::array kNames = {"Q", "K", "V", "O", "LSE", "dO", "dQ", "dK", "dV"};
using Values = std::array<std::vector<float>, kRoles>;

constexpr int kBatch = 3;
constexpr int kHeads = 2;
constexpr int kSize = 64;

/// The queries or the keys. Packed, they leave unused rows before, between and after sequences.
struct Side {
  int extent, total_rows;
  std::vector<int> lengths, first_rows;
};
const Side kQueries = {140, 230, {70, 0, 133}, {2, 75, 80, 220}};
const Side kKeys = {160, 280, {150, 20, 90}, {1, 155, 180, 275}};

const Side& side_of(int role) {
  return role == kK || role == kV || role == kDk || role == kDv ? kKeys : kQueries;
}

bool is_result(int role) { return role > kV && role != kOutputGradient; }

/// Elements in one token of all heads. Every tensor is token-major.
int row_size(int role) { return role == kLse ? kHeads : kHeads * kSize; }

/// A NaN that survives bfloat16, and that no arithmetic on a GPU produces.
constexpr std::uint32_t kPoison = 0xFFFF0000;

struct Layout {
  const char* name;
  std::set<int> dense = {};
  /// Offsets count elements, and move each sequence of all tensors but LSE by so many.
  std::optional<std::array<int, kBatch + 1>> shifts = {};
  bool has_total_rows = true;

  [[nodiscard]] std::vector<int> offsets(int role) const {
    std::vector<int> result = side_of(role).first_rows;
    for (int b = 0; shifts && b <= kBatch; ++b) {
      result[b] = result[b] * row_size(role) + (role == kLse ? 0 : (*shifts)[b]);
    }
    return result;
  }

  /// Moves a dense tensor's rows to where this layout has them, with poison everywhere else.
  [[nodiscard]] std::vector<float> place(int role, const std::vector<float>& values) const {
    if (dense.contains(role)) return values;
    const Side& side = side_of(role);
    const int row = row_size(role);
    std::vector<float> placed(side.total_rows * row, std::bit_cast<float>(kPoison));
    for (int b = 0; b < kBatch; ++b) {
      const int shift = shifts && role != kLse ? (*shifts)[b] / 8 * 8 : 0;
      std::copy_n(&values[b * side.extent * row], side.lengths[b] * row,
                  &placed[side.first_rows[b] * row + shift]);
    }
    return placed;
  }
};

enum class Direction { kForward, kBackward };

/// A plan for one pass of causal attention.
class Pass {
 public:
  Pass(Direction direction, const Layout& layout, DataType type, const PlanOptions& target) {
    const AttentionOptions options = {
        .causal = true, .q_lengths = index(kQueries.lengths), .kv_lengths = index(kKeys.lengths)};
    const int inputs = direction == Direction::kForward ? kOutput : kDq;
    auto& t = tensors_;
    for (int role = 0; role < inputs; ++role) {
      const OutputLayout storage = storage_of(layout, role);
      TensorSpec spec = {role == kLse ? DataType::kFloat32 : type,
                         {kBatch, kHeads, side_of(role).extent, kSize},
                         storage.strides,
                         storage.ragged};
      spec.dims.resize(spec.strides.size());
      t.push_back(graph_.input(spec));
    }
    if (direction == Direction::kForward) {
      const AttentionResult result = graph_.attention(t[kQ], t[kK], t[kV], options);
      t.insert(t.end(), {result.output, result.lse});
    } else {
      const AttentionGradients gradients = graph_.attention_backward(
          {t[kQ], t[kK], t[kV], t[kOutput], t[kLse], t[kOutputGradient]}, options);
      t.insert(t.end(), {gradients.q, gradients.k, gradients.v});
    }
    for (int role = inputs; role < std::ssize(t); ++role)
      graph_.output(t[role], storage_of(layout, role));
    plan_ = graph_.build(target);
  }

  void run_on_cpu(Values& values) const {
    std::vector<Binding> bindings;
    bindings.reserve(tensors_.size() + indices_.size());
    for (const Tensor tensor : tensors_)
      bindings.push_back({tensor, values[bindings.size()].data()});
    for (const auto& [tensor, numbers] : indices_) bindings.push_back({tensor, numbers.data()});
    std::vector<std::byte> workspace(plan_->workspace_bytes());
    plan_->execute(bindings, {workspace.data(), workspace.size()});
  }

  void run_on_gpu(const std::deque<Buffer<std::uint16_t>>& buffers) const {
    std::vector<Binding> bindings;
    bindings.reserve(tensors_.size() + indices_.size());
    for (const Tensor tensor : tensors_)
      bindings.push_back({tensor, buffers[bindings.size()].data()});
    std::deque<Buffer<int>> indices;
    for (const auto& [tensor, numbers] : indices_) {
      bindings.push_back({tensor, indices.emplace_back(numbers).data()});
    }
    const Buffer<std::uint8_t> workspace(std::max<std::size_t>(plan_->workspace_bytes(), 1), 0xFF);
    plan_->execute(bindings, {workspace.data(), workspace.bytes()});
    runtime::check(runtime::driver().synchronize(), "running the plan");
  }

 private:
  Tensor index(const std::vector<int>& values) {
    const Tensor tensor = graph_.input({DataType::kInt32, {std::ssize(values)}});
    indices_.emplace_back(tensor, values);
    return tensor;
  }

  OutputLayout storage_of(const Layout& layout, int role) {
    const int64_t row = row_size(role);
    OutputLayout storage = {{side_of(role).extent * row, row / kHeads, row}};
    if (role != kLse) storage.strides.push_back(1);
    if (layout.dense.contains(role)) return storage;
    storage.ragged = Ragged{index(layout.offsets(role)), layout.shifts ? 1 : row};
    if (layout.has_total_rows) storage.ragged->total_rows = side_of(role).total_rows;
    return storage;
  }

  Graph graph_;
  /// By role.
  std::vector<Tensor> tensors_;
  std::vector<std::pair<Tensor, std::vector<int>>> indices_;
  std::optional<Plan> plan_;
};

/// Dense inputs that bfloat16 holds exactly, with poison past the lengths, and their results.
Values reference() {
  Values values;
  std::mt19937 generator(1);
  std::normal_distribution<float> normal;
  Layout layout = {"Dense"};
  for (int role = 0; role < kRoles; ++role) {
    layout.dense.insert(role);
    const Side& side = side_of(role);
    const int entry = side.extent * row_size(role);
    values[role].assign(kBatch * entry, std::bit_cast<float>(kPoison));
    for (int b = 0; !is_result(role) && b < kBatch; ++b) {
      std::generate_n(&values[role][b * entry], side.lengths[b] * row_size(role), [&] {
        return std::bit_cast<float>(std::bit_cast<std::uint32_t>(normal(generator)) >> 16 << 16);
      });
    }
  }
  for (const Direction direction : {Direction::kForward, Direction::kBackward}) {
    Pass(direction, layout, DataType::kFloat32, {Device::cpu()}).run_on_cpu(values);
  }
  return values;
}

/// LSE keeps both halves of each float, and the others only the upper one.
std::vector<std::uint16_t> to_words(int role, const std::vector<float>& values) {
  std::vector<std::uint16_t> words;
  for (const float value : values) {
    if (role == kLse) words.push_back(std::bit_cast<std::uint32_t>(value));
    words.push_back(std::bit_cast<std::uint32_t>(value) >> 16);
  }
  return words;
}

/// Poison and infinities must match exactly.
testing::AssertionResult agrees(int role, const std::vector<std::uint16_t>& words,
                                const std::vector<float>& expected) {
  float largest = 0;
  for (const float x : expected) largest = std::max(largest, std::isfinite(x) ? std::abs(x) : 0);
  const float tolerance = largest * (role == kLse ? 0x1p-16F : 0x1p-7F);
  auto word = words.begin();
  for (std::size_t i = 0; i < expected.size(); ++i) {
    std::uint32_t bits = role == kLse ? *word++ : 0;
    bits |= std::uint32_t{*word++} << 16;
    const auto actual = std::bit_cast<float>(bits);
    if (bits == std::bit_cast<std::uint32_t>(expected[i])) continue;
    if (std::abs(actual - expected[i]) <= tolerance) continue;
    return testing::AssertionFailure() << kNames[role] << " has " << actual << ", not "
                                       << expected[i] << ", in row " << i / row_size(role);
  }
  return testing::AssertionSuccess();
}

void check(const Layout& layout, const Knobs& backward_knobs) {
  static const Values kReference = reference();
  std::deque<Buffer<std::uint16_t>> buffers;
  for (int role = 0; role < kRoles; ++role) {
    std::vector<float> values = layout.place(role, kReference[role]);
    if (is_result(role)) std::ranges::fill(values, std::bit_cast<float>(kPoison));
    buffers.emplace_back(to_words(role, values));
  }
  const auto type = DataType::kBFloat16;
  const char* engine = engines::sm90::decline_device(Device::cuda()) ? "sm80" : "sm90";
  Pass(Direction::kForward, layout, type, {Device::cuda(), engine}).run_on_gpu(buffers);
  Pass(Direction::kBackward, layout, type, {Device::cuda(), engine, backward_knobs})
      .run_on_gpu(buffers);
  for (int role = 0; role < kRoles; ++role) {
    EXPECT_TRUE(agrees(role, buffers[role].read(), layout.place(role, kReference[role])));
  }
}

const std::vector<Layout> kLayouts = {
    {.name = "TokenOffsets"},
    {.name = "ElementOffsets", .shifts = {{8, 16, 72, 72}}},
    {.name = "MisalignedStartsRoundedDown", .shifts = {{4, 17, 79, 79}}},
    {.name = "NoTotalRows", .has_total_rows = false},
    {.name = "ElementOffsetsAndNoTotalRows", .shifts = {{8, 16, 72, 72}}, .has_total_rows = false},
    {.name = "DenseQueries", .dense = {kQ, kOutputGradient, kOutput, kLse, kDq}},
    {.name = "DenseLse", .dense = {kLse}},
    {.name = "DenseDqAndDk", .dense = {kDq, kDk}},
    {.name = "DenseOutputGradientAndDv", .dense = {kOutputGradient, kDv}},
};

using Sm90Layout = testing::TestWithParam<Layout>;

TEST_P(Sm90Layout, MatchesTheCpuAndLeavesGapsUnwritten) { check(GetParam(), {{"single_pass", 0}}); }

TEST_P(Sm90Layout, DoesSoWhenDqIsSummedAtomically) { check(GetParam(), {{"single_pass", 1}}); }

INSTANTIATE_TEST_SUITE_P(With, Sm90Layout, testing::ValuesIn(kLayouts),
                         [](const auto& info) { return info.param.name; });

}  // namespace
}  // namespace treadle::tests
