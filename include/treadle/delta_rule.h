// Linear attention by the gated delta rule: GDN, KDA, GDN-2 and GDP. Each value head of each
// sequence keeps a state S of K x V numbers, and each token does:
//
//   S = diag(exp(decay)) S
//   S = S + k (write * v - S^T (beta * k))^T     once for each of its n updates
//   output = scale * S^T q
//
// B is the batch, T the tokens, N the sequences, H the heads of Q and K, and HV the value heads, a
// multiple of H. Value head j uses head j / (HV / H). Every tensor is dense, with any strides.
#pragma once

#include <optional>

#include "treadle/tensor.h"

namespace treadle {

struct DeltaRuleInputs {
  /// (B, T, H, K), (B, T n, H, K) and (B, T n, HV, V), of one type: float16, bfloat16 or float32.
  /// The gates below may each have any of those types.
  Tensor q, k, v;
  /// The erase gate: (B, T n, HV), or (B, T n, HV, K) with a `write` gate.
  Tensor beta;
  /// A natural logarithm, at most 0: (B, T, HV) or (B, T, HV, K). Unset means no decay.
  std::optional<Tensor> decay = {};
  /// (B, T n, HV) or (B, T n, HV, V). Unset means `beta`, after its activation.
  std::optional<Tensor> write = {};
  /// float32 (N, HV, K, V). Unset means zeros.
  std::optional<Tensor> initial_state = {};
  /// int32 or int64 (N + 1), read on the device and clamped to [0, T]: the first token of each
  /// sequence of a packed batch, whose B is 1. They must not decrease. Tokens of no sequence are
  /// not read, and their output and gradients are zeros. Unset means that N is B.
  std::optional<Tensor> offsets = {};
};

/// Takes `decay` as logits. With z = decay + dt_bias and a = exp(a_log), the logarithm is
/// -a softplus(z), or lower_bound * sigmoid(a z).
struct DecayActivation {
  /// (HV). Unset means zeros.
  std::optional<Tensor> a_log = {};
  /// (HV) or (HV, K), as `decay` is. Unset means zeros.
  std::optional<Tensor> dt_bias = {};
  /// Negative.
  std::optional<float> lower_bound = {};
};

enum class BetaActivation {
  kNone,
  kSigmoid,
  /// 2 sigmoid(beta), which allows the transition negative eigenvalues.
  kDoubledSigmoid,
};

struct DeltaRuleOptions {
  /// Unset means 1 / sqrt(K).
  std::optional<float> scale = {};
  /// n. Row t n + j of k, v, beta and write is update j of token t.
  int updates_per_token = 1;
  /// Divides each row x of Q and K by sqrt(sum(x^2) + 1e-6).
  bool normalize_qk = false;
  std::optional<DecayActivation> decay_activation = {};
  BetaActivation beta_activation = BetaActivation::kNone;
  /// Every state, and every gradient of one, is (N, HV, V, K).
  bool transposed_states = false;
  /// A sequence's results have the same bits whatever else is in the batch.
  bool batch_invariant = false;
  /// Writes the final state over `initial_state`, an input of the graph. Not for the backward pass.
  bool update_state = false;
  /// int32 or int64 (N), read on the device, with `update_state`: `initial_state` is a pool of any
  /// number of states, and these are the distinct slots of the sequences. A sequence whose slot is
  /// outside the pool starts from zeros, and its final state is dropped.
  std::optional<Tensor> state_slots = {};
};

/// Each is computed only if it is marked as an output or read by another operation.
struct DeltaRuleResult {
  /// (B, T, HV, V), in V's type.
  Tensor output;
  /// Like `initial_state`. Absent with `update_state`.
  std::optional<Tensor> final_state;
};

/// The gradients at the forward pass's results.
struct DeltaRuleResultGradients {
  Tensor output;
  /// Unset means zeros.
  std::optional<Tensor> final_state = {};
};

/// Each has the type and dims of its input, and is present if that is. They have the same bits on
/// every run.
struct DeltaRuleGradients {
  Tensor q, k, v, beta;
  std::optional<Tensor> decay, write, initial_state, a_log, dt_bias;
};

}  // namespace treadle
