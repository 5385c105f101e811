// A problem's score function as the Hopper kernels take it: text to compile, and arguments.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "attention/function_parameters.h"
#include "attention/score_parameters.h"
#include "engines/engine.h"
#include "engines/kernel_text.h"

namespace treadle::engines::sm90 {

/// Where there is no function, it changes nothing.
class ScoreFunction {
 public:
  enum class Pass { kForward, kBackward };

  ScoreFunction() = default;
  ScoreFunction(const graph::AttentionProblem& problem, Pass pass);

  [[nodiscard]] std::optional<std::string> decline() const;
  [[nodiscard]] attention::FunctionConfig config() const;
  [[nodiscard]] KernelText added_to(KernelText kernel) const;

  /// Completes what `score_parameters` gave. Returns the factor that the kernel's gradients lack.
  template <class Parameters>
  float bind(attention::WithFunction<Parameters>& parameters, const Execution& execution) const {
    return state_ ? bind(parameters.score, parameters.function, execution) : 1;
  }

 private:
  struct State;

  float bind(attention::ScoreParameters& score, attention::FunctionParameters& function,
             const Execution& execution) const;

  std::shared_ptr<const State> state_;
};

}  // namespace treadle::engines::sm90
