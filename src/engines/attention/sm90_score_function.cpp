#include "engines/attention/sm90_score_function.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "codegen/device_text.h"
#include "codegen/score_hoisting.h"
#include "engines/attention/sm90_common.h"
#include "engines/cpu/evaluator.h"
#include "support/text.h"

namespace treadle::engines::sm90 {
namespace {

using support::concat;

// The host's part runs on the stack.
constexpr std::size_t kMostScratchBytes = 32 << 10;
// Its first results are the factors of the score and of the gradient.
constexpr int kFactors = 2;
// A factor of 0 would turn a hidden score into NaN.
constexpr float kLeastFactor = 1e-30F;

std::string tensor_text(const graph::Operand& tensor, std::size_t number) {
  const int unit_axes = (tensor.strides[2] == 1 ? 4 : 0) | (tensor.strides[3] == 1 ? 8 : 0);
  return concat("template <> struct ScoreTensor<", number,
                "> {\n  using Stored = ", codegen::device_type(tensor.type),
                ";\n  static constexpr int kAxes = ", codegen::varying_axes(tensor),
                ", kUnitAxes = ", unit_axes, ";\n};\n");
}

std::string expression_text(const codegen::Expression& expression, const std::string& name) {
  return codegen::device_function(expression, name, codegen::Accuracy::kApproximate,
                                  codegen::exact_terms(expression));
}

}  // namespace

struct ScoreFunction::State {
  graph::ScoreProgram program;
  codegen::HoistedScore parts;
  cpu::Evaluator host = {parts.host, cpu::kBaselineBatches, cpu::kBatchGroup};
  bool scales_early = false;

  [[nodiscard]] int uniforms() const {
    return static_cast<int>(parts.host.results().size()) - kFactors;
  }
};

ScoreFunction::ScoreFunction(const graph::AttentionProblem& problem, Pass pass) {
  if (!problem.score_function) return;
  State state = {*problem.score_function,
                 codegen::hoist_score_function(problem, pass == Pass::kBackward)};
  state.scales_early = score_config(problem, state.parts.config).scales_early();
  state_ = std::make_shared<const State>(std::move(state));
}

std::optional<std::string> ScoreFunction::decline() const {
  if (!state_ || (state_->uniforms() <= attention::kMostUniforms &&
                  state_->host.scratch_bytes() <= kMostScratchBytes)) {
    return std::nullopt;
  }
  return concat("the score function has too many constants and host scalars; it takes ",
                attention::kMostUniforms);
}

attention::FunctionConfig ScoreFunction::config() const {
  return state_ ? state_->parts.config : attention::FunctionConfig{};
}

KernelText ScoreFunction::added_to(KernelText kernel) const {
  if (!state_) return kernel;
  const auto& [config, host, forward, backward] = state_->parts;
  std::string& text = kernel.declarations;
  text += "\n#include \"attention/score_function.cuh\"\nnamespace treadle::attention {\n";
  std::vector<codegen::Term> terms = forward.terms();
  terms.insert(terms.end(), backward.terms().begin(), backward.terms().end());
  for (std::size_t i = 0; i < state_->program.tensors.size(); ++i) {
    const auto is_it = [i](const codegen::Term& term) {
      return term.op == codegen::Op::kInput &&
             std::cmp_equal(term.detail, attention::kFirstTensor + i);
    };
    if (std::ranges::any_of(terms, is_it)) text += tensor_text(state_->program.tensors[i], i);
  }
  text += expression_text(forward, "ScoreForward");
  if (config.kept == attention::Kept::kRawScore) text += expression_text(backward, "ScoreBackward");
  text += "}";
  kernel.parameter_type = "WithFunction<" + kernel.parameter_type + ">";
  return kernel;
}

float ScoreFunction::bind(attention::ScoreParameters& score,
                          attention::FunctionParameters& function,
                          const Execution& execution) const {
  const auto& [program, parts, host, scales_early] = *state_;
  for (std::size_t i = 0; i < program.tensors.size(); ++i) {
    function.tensors[i].data = execution.addresses[program.tensors[i].id];
    std::ranges::copy(program.tensors[i].strides, function.tensors[i].strides);
  }

  alignas(double) std::array<std::byte, kMostScratchBytes> scratch;
  std::memset(scratch.data(), 0, host.scratch_bytes());
  host.prepare(scratch.data());
  for (const codegen::Term& term : parts.host.terms()) {
    if (term.op != codegen::Op::kInput) continue;
    const graph::Operand& scalar = program.host_scalars[term.detail];
    cpu::kBaselineBatches.reader(scalar.type)(
        execution.addresses[scalar.id], 0, 1,
        host.input(scratch.data(), static_cast<int>(term.detail)));
  }
  host.run(scratch.data(), 1);
  for (int i = 0; i < state_->uniforms(); ++i) {
    std::memcpy(&function.uniforms[i], host.result(scratch.data(), kFactors + i),
                sizeof(tile::u64));
  }

  std::array<float, kFactors> factors = {};
  for (int i = 0; i < kFactors; ++i)
    std::memcpy(&factors[i], host.result(scratch.data(), i), sizeof(float));
  set_scale(score, std::max(factors[0], kLeastFactor), scales_early);
  return factors[1];
}

}  // namespace treadle::engines::sm90
