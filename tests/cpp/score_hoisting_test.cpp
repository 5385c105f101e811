// What the host and a kernel compute together is the score function as it was written.
#include "codegen/score_hoisting.h"

#include <gtest/gtest.h>

#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <random>
#include <set>

#include "engines/cpu/evaluator.h"

namespace treadle::codegen {
namespace {

using attention::Kept;
using enum Pointwise;
using Kind = graph::ScoreStep::Kind;
/// By the number of the input. Every one here has 32 bits, or is a bool.
using Values = std::array<std::int32_t, kFirstUniform + attention::kMostUniforms>;

std::int32_t bits(float value) { return std::bit_cast<std::int32_t>(value); }
float real(std::int32_t value) { return std::bit_cast<float>(value); }

std::vector<std::int32_t> evaluate(const Expression& expression, const std::int32_t* inputs) {
  const engines::cpu::Evaluator evaluator(expression, engines::cpu::kBaselineBatches,
                                          engines::cpu::kBatchGroup);
  std::vector<std::byte> scratch(evaluator.scratch_bytes());
  evaluator.prepare(scratch.data());
  for (const Term& term : expression.terms()) {
    if (term.op != Op::kInput) continue;
    std::memcpy(evaluator.input(scratch.data(), static_cast<int>(term.detail)),
                inputs + term.detail, 4);
  }
  evaluator.run(scratch.data(), 1);
  std::vector<std::int32_t> results(expression.results().size());
  for (int i = 0; i < std::ssize(results); ++i)
    std::memcpy(&results[i], evaluator.result(scratch.data(), i), 4);
  return results;
}

class Draw {
 public:
  explicit Draw(unsigned seed) : random_(seed) {}

  float number() {
    return std::uniform_real_distribution(0.5F, 2.0F)(random_) * (below(3) == 0 ? -1.0F : 1.0F);
  }
  int below(int count) { return static_cast<int>(random_() % count); }

  graph::ScoreProgram program() {
    program_.host_scalars.emplace_back();
    score_ = add({Kind::kScore});
    key_ = add({.kind = Kind::kPosition, .number = 3, .options = {DataType::kInt32}});
    program_.result = chain(score_);
    if (below(2) == 0) program_.gradient = chain(add({Kind::kGradient}));
    return program_;
  }

 private:
  int add(const graph::ScoreStep& step) {
    program_.steps.push_back(step);
    return static_cast<int>(program_.steps.size()) - 1;
  }
  int call(Pointwise operation, const std::vector<int>& arguments) {
    return add({.kind = Kind::kCall, .operation = operation, .arguments = arguments});
  }
  int constant(double value) {
    return add({.kind = Kind::kConstant, .constant = value, .options = {DataType::kFloat32}});
  }
  int uniform() { return below(2) == 0 ? constant(number()) : add({Kind::kHostScalar}); }

  int chain(int value) {
    for (int count = below(6); count > 0; --count) {
      const std::array others = {uniform(), uniform(), score_, value, key_};
      const int other = others[below(5)];
      const std::array choices = {call(kMul, {other, value}), call(kDiv, {value, uniform()}),
                                  call(kTanh, {value}),       call(kNeg, {value}),
                                  call(kSub, {value, other}), call(kDiv, {value, key_})};
      value = choices[below(6)];
    }
    if (below(3) != 0) return value;
    const int hidden = constant(-std::numeric_limits<double>::infinity());
    const int mask = call(kLess, {key_, constant(2.5)});
    return below(2) == 0 ? call(kSelect, {value, hidden, mask})
                         : call(kSelect, {hidden, value, mask});
  }

  std::mt19937 random_;
  graph::ScoreProgram program_;
  int score_ = 0, key_ = 0;
};

void expect_close(float actual, float wanted) {
  if (actual != wanted) {
    EXPECT_NEAR(actual, wanted, 1e-4 * (1 + std::abs(wanted)));
  }
}

TEST(ScoreHoisting, KeepsTheMeaningOfRandomFunctions) {
  std::set<std::pair<bool, Kept>> forms;
  for (unsigned seed = 0; seed < 2000; ++seed) {
    SCOPED_TRACE(seed);
    Draw draw(seed);
    graph::AttentionProblem problem;
    problem.q.type = seed % 2 == 0 ? DataType::kBFloat16 : DataType::kFloat16;
    problem.scale = draw.number();
    problem.score_function = draw.program();
    const auto [config, host, forward, backward] = hoist_score_function(problem, true);
    forms.emplace(config.is_complete, config.kept);

    const float raw = draw.number();
    const float arriving = draw.number();
    Values inputs = {bits(raw * static_cast<float>(problem.scale)), bits(arriving)};
    inputs[kFirstPosition + 3] = 1 + draw.below(4);
    inputs[kFirstUniform] = bits(draw.number());
    const auto wanted = evaluate(score_expression(problem, ScorePart::kBoth), inputs.data());

    const auto from_host = evaluate(host, &inputs[kFirstUniform]);
    std::copy(from_host.begin() + 2, from_host.end(), &inputs[kFirstUniform]);
    inputs[kScoreInput] = bits(raw);
    const auto given = evaluate(forward, inputs.data());
    EXPECT_GT(real(from_host[0]), 0);
    expect_close(real(given[0]) * real(from_host[0]), real(wanted[0]));

    float gradient = config.kept == Kept::kSlope ? arriving * real(given[1]) : arriving;
    if (config.kept == Kept::kRawScore) gradient = real(evaluate(backward, inputs.data())[0]);
    expect_close(gradient * real(from_host[1]), real(wanted[1]));
  }
  EXPECT_EQ(forms.size(), 6);
}

}  // namespace
}  // namespace treadle::codegen
