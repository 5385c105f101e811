// A region inside another kernel, as attention runs a score function or a matmul its epilogue.
#include <cmath>

#include "engines/pointwise/cuda_program.h"
#include "harness.h"

namespace treadle::tile {
namespace {

using codegen::Access;
using codegen::Value;
using enum DataType;

constexpr int kRows = 8;
constexpr int kColumns = 8;
enum Id { kScore, kBias, kSlope, kCap, kNewScore, kGradient };

/// `cap * tanh(score / cap) + bias[j] + slope[i] * j`, with its derivative as a stored result.
codegen::Region score_function() {
  codegen::Region region = {{kRows, kColumns}, {}, {}, {}, {}};
  const auto access = [&](int id, DataType type, std::vector<std::int64_t> strides) {
    return Access{{id, type, region.dims, std::move(strides)}};
  };
  const auto input = [&](Access from, Access::Source source = Access::Source::kMemory) {
    from.source = source;
    region.inputs.push_back(from);
    return region.expression.input(static_cast<int>(region.inputs.size()) - 1, from.type);
  };
  const Value score = input(access(kScore, kFloat32, {kColumns, 1}));
  const Value bias = input(access(kBias, kInt8, {0, 1}));
  const Value slope = input(access(kSlope, kFloat32, {1, 0}));
  const Value cap = input(access(kCap, kFloat32, {0, 0}), Access::Source::kHost);
  const Value column = input(access(-1, kInt32, {0, 1}), Access::Source::kPosition);
  const Value result = cap * call(codegen::Op::kTanh, score / cap) + bias + slope * column;
  region.expression.add_result(result);
  region.expression.add_result(derivative(result, score, constant_like(score, 1)));
  region.outputs = {access(kNewScore, kFloat32, {kColumns, 1}),
                    access(kGradient, kFloat32, {1, kRows})};
  return region;
}

// Each thread holds two adjacent scores, as in an accumulator.
constexpr const char* kKernel = R"(
  using namespace treadle::pointwise;
  struct Arguments { float* scores; Operand operands[7]; };
  extern "C" __global__ void test(const __grid_constant__ Arguments arguments) {
    const int thread = treadle::tile::thread_index();
    const Position<Score::kConfig> place = {.at = {thread % 4 * 2, thread / 4}};
    Unit<Score, 2> unit;
    unit.load({}, arguments.operands, place);
    const auto results = unit.apply([&](auto, int k) { return (2 * thread + k) * 0.25F; });
    results.store({}, arguments.operands, place);
    for (int k = 0; k < 2; ++k) arguments.scores[2 * thread + k] = results.value(Slot<0>{}, k);
  })";

void check(codegen::Accuracy accuracy, double tanh_error) {
  const codegen::Region region = score_function();
  const auto program = engines::embedded_program(region, std::vector<int>{kScore, kNewScore}, 2);
  const std::vector<signed char> biases = {3, -1, 4, -1, 5, -9, 2, 6};
  const std::vector<float> slopes = {2, 7, -1, 8, -2, 8, 1, 0};
  const Buffer bias(biases);
  const Buffer slope(slopes);
  const Buffer<float> scores(kRows * kColumns, NAN);
  const Buffer<float> gradients(kRows * kColumns, NAN);
  float cap = 8;

  struct {
    float* scores;
    pointwise::Operand operands[7];
  } arguments = {scores.data(), {}};
  void* const addresses[] = {nullptr, bias.data(), slope.data(), &cap, nullptr, gradients.data()};
  program.describe(arguments.operands);
  ASSERT_TRUE(program.bind(arguments.operands, {addresses}));
  const std::string text =
      "#include \"pointwise/unit.cuh\"\n" + program.text(region, "Score", accuracy);
  runtime::load_kernel({"test", text + kKernel, "sm_90a"}, 0, 0)
      .launch({.threads = 32}, &arguments, nullptr);

  const std::vector<float> new_scores = scores.read();
  const std::vector<float> new_gradients = gradients.read();
  for (int i = 0; i < kRows; ++i) {
    for (int j = 0; j < kColumns; ++j) {
      const double capped = std::tanh((i * kColumns + j) * 0.25 / cap);
      EXPECT_NEAR(new_scores[i * kColumns + j], cap * capped + biases[j] + slopes[i] * j,
                  1e-5 + cap * tanh_error);
      EXPECT_NEAR(new_gradients[j * kRows + i], 1 - capped * capped, 1e-6 + 2 * tanh_error);
    }
  }
}

TEST(EmbeddedRegion, TakesAndGivesValuesInRegisters) { check(codegen::Accuracy::kFull, 0); }

TEST(EmbeddedRegion, CanBeApproximate) { check(codegen::Accuracy::kApproximate, 0x1p-10); }

}  // namespace
}  // namespace treadle::tile
