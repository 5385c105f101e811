// Depthwise causal convolutions. `x` is (B, D, T), of any float type and with any strides. Results
// of its dims have its type, and have channels innermost if it does. Filters, biases and states are
// of any float type, which is also that of their gradients.
#pragma once

#include <cstdint>
#include <optional>

#include "treadle/tensor.h"

namespace treadle {

struct CausalConvOptions {
  /// (D).
  std::optional<Tensor> bias = {};
  bool silu = false;
  /// int32 or int64 (B, T), read on the device. A sequence starts wherever the id changes. It goes
  /// with neither `offsets` nor states.
  std::optional<Tensor> sequence_ids = {};
  /// int32 or int64 (N + 1), read on the device and not decreasing: N sequences, packed into B = 1.
  /// A token outside them all gives 0 and has no gradient.
  std::optional<Tensor> offsets = {};
  /// (N, D, L) with L >= W - 1, oldest first: the inputs before each sequence, which are otherwise
  /// 0. Without `offsets`, N is B.
  std::optional<Tensor> initial_state = {};
  /// L, where no state that is given shows it. Unset means W - 1.
  std::optional<std::int64_t> state_length = {};
};

/// Here and in the gradients, each is computed only if it is an output or another operation reads
/// it.
struct CausalConvResult {
  Tensor output;
  /// (N, D, L): the last inputs of each history and sequence together, in the type of the initial
  /// state, or else of x. Absent with `sequence_ids`.
  std::optional<Tensor> final_state;
};

struct CausalConvBackwardInputs {
  Tensor x, weight, output_gradient;
  std::optional<Tensor> final_state_gradient = {};
};

struct CausalConvGradients {
  Tensor x, weight;
  /// Present if the forward pass had them.
  std::optional<Tensor> bias = {};
  std::optional<Tensor> initial_state = {};
};

struct CausalConvUpdateOptions {
  /// (D).
  std::optional<Tensor> bias = {};
  bool silu = false;
  /// int32 or int64 (N), read on the device: the slot of each row, all different. A row whose slot
  /// is outside the state, such as -1, gives 0 and changes nothing. Unset means the row's number.
  std::optional<Tensor> slots = {};
};

/// The inputs of Hyena's back-to-back block, or their gradients. With p = conv(x, projection) and
/// z[d] = p[3d + 1] * p[3d + 2], the block gives p[3d] * (conv(z, mixer)[d] + skip[d] * z[d]).
struct B2bConvTensors {
  /// (B, 3D, T), (3D, W1), (D, W2) and (D).
  Tensor x, projection, mixer, skip;
};

}  // namespace treadle
