// Every form of causal convolution, in both directions. They differ in which roles have a tensor.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "graph/operands.h"
#include "graph/tensors.h"
#include "treadle/causal_conv.h"

namespace treadle::graph {

struct CausalConv {
  enum class Form : std::uint8_t { kDirect, kUpdate, kBackToBack, kFft };
  /// In the back-to-back form, the weight is the projection and the bias is the skip.
  enum Role : std::uint8_t {
    kX,
    kWeight,
    kBias,
    kMixer,
    kState,
    kIds,
    kOffsets,
    kSlots,
    kOutputGradient,
    kFinalStateGradient,
    // The results. The gradients are in the order of the first inputs.
    kOutput,
    kFinalState,
    kXGradient,
    kWeightGradient,
    kBiasGradient,
    kMixerGradient,
    kStateGradient,
    kRoleCount,
  };

  Form form = Form::kDirect;
  bool silu = false;
};

/// A convolution as the caller described it.
struct CausalConvNode : CausalConv {
  std::optional<std::int64_t> state_length = {};
  std::array<std::optional<Tensor>, kRoleCount> tensors = {};

  static CausalConvNode direct(Tensor x, Tensor weight, const CausalConvOptions& options);
  static CausalConvNode update(Tensor x, Tensor state, Tensor weight,
                               const CausalConvUpdateOptions& options);
  static CausalConvNode back_to_back(const B2bConvTensors& inputs);
  static CausalConvNode fft(Tensor x, Tensor weight);

  /// Each adds the results of its pass to `table`, and checks the handles and nothing else.
  CausalConvResult add_forward(TensorTable& table);
  CausalConvGradients add_backward(TensorTable& table, Tensor output_gradient,
                                   std::optional<Tensor> final_state_gradient = {});
};

/// A validated convolution. Every dim is below 2^30. A result that nothing needs has no operand.
struct CausalConvProblem : CausalConv {
  static constexpr std::string_view kName = "causal convolution";

  /// Each float operand has rank 3, as (batch or sequence, channel, token or tap).
  std::array<std::optional<Operand>, kRoleCount> operands = {};
  /// Of the output.
  std::int64_t batch = 0, channels = 0, tokens = 0;
  std::int64_t width = 0, mixer_width = 0;
  std::int64_t sequences = 0, state_length = 0;

  [[nodiscard]] bool has(Role role) const { return operands[role].has_value(); }
  [[nodiscard]] const Operand& operator[](Role role) const { return *operands[role]; }
  [[nodiscard]] bool is_backward() const { return has(kOutputGradient); }
};

/// The state of an update is among them.
std::vector<Tensor> results_of(const CausalConvNode& node);

CausalConvProblem validate(const CausalConvNode& node, TensorTable& tensors);

std::vector<OperandUse> operands_of(const CausalConvProblem& problem);

std::vector<const Operand*> updated_by(const CausalConvProblem& problem);

}  // namespace treadle::graph
