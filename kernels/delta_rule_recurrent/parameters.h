// What the host tells the token-by-token kernels of the delta rule.
#pragma once

#include "tile/integers.h"

namespace treadle::recurrent {

using tile::i32;
using tile::i64;

inline constexpr int kWarpThreads = 32;
inline constexpr int kLargestHead = 256;
/// Steps staged in shared memory at a time. A step is one row of k and v.
inline constexpr int kStagedSteps = 8;
/// The backward pass keeps a state after every so many steps.
inline constexpr int kCheckpointSteps = 64;

enum class Type { kAbsent, kFloat32, kFloat16, kBFloat16 };
enum class DecayForm { kLogarithm, kSoftplus, kBoundedSigmoid };
/// The axis along which a state goes in accesses of 16 bytes.
enum class StateVectors { kNone, kKeys, kValues };

struct Config {
  int keys, values;
  int warps;
  Type rows, beta, decay, write, a_log, dt_bias;
  /// 1 for a gate that is per head.
  int beta_channels, decay_channels, write_channels;
  bool normalizes;
  DecayForm decay_form;
  /// The limit of beta's sigmoid, or 0 if it has none.
  int beta_limit;
  StateVectors state_vectors;
  /// Whether the channels of every input but the state are adjacent.
  bool has_dense_rows;
};

/// A warp holds the whole of one axis of a state, of `size`, spread over this many lanes.
constexpr int lanes_along(int size) { return size > 128 ? 16 : 8; }
constexpr int padded(int size) { return tile::round_up(size, 4 * lanes_along(size)); }
/// How much of the other axis the warp holds.
constexpr int warp_width(int size) { return 4 * kWarpThreads / lanes_along(size); }

/// `data` is null for a tensor that is absent.
struct View {
  void* data;
  i64 strides[4];

  [[nodiscard]] constexpr i64 offset(i64 i, i64 j = 0, i64 k = 0) const {
    return i * strides[0] + j * strides[1] + k * strides[2];
  }
};

struct Sequence {
  i32 batch, first_step, steps;
};

struct Batch {
  tile::Integers offsets;
  i32 sequences, tokens, updates;

  [[nodiscard]] i32 offset(i32 i) const {
    return static_cast<i32>(tile::clamp<i64>(offsets[i], 0, tokens));
  }
  [[nodiscard]] Sequence sequence(i32 i) const {
    if (offsets.data == nullptr) return {i, 0, tokens * updates};
    const i32 first = offset(i);
    return {0, first * updates, tile::greater(offset(i + 1) - first, 0) * updates};
  }
  /// The sequences lie from the first token to the end.
  [[nodiscard]] i32 first_token() const { return offsets.data == nullptr ? 0 : offset(0); }
  [[nodiscard]] i32 end_token() const {
    return offsets.data == nullptr ? tokens : offset(sequences);
  }
};

/// The inputs, or their gradients. a_log and dt_bias are viewed as (1, 1, HV, channels).
struct Views {
  View q, k, v, beta, decay, write, initial_state, a_log, dt_bias;
};

struct Inputs : Views {
  Batch batch;
  i32 value_heads;
  /// Value heads for each head of q and k.
  i32 group;
  float scale, lower_bound;
};

struct ForwardParameters {
  Inputs inputs;
  View output, final_state;
  tile::Integers slots;
  i64 slot_count;
};

enum class Phase { kColumns, kRows, kInputs, kTotals };

struct BackwardParameters {
  Inputs inputs;
  View d_output, d_final_state;
  Views gradients;
  /// In the workspace, float32 (B, T n, HV, V or K). An update is the row that a step adds along k,
  /// and `erased` is beta * k.
  View update, d_update, d_q, d_k, d_erased, d_decay;
  /// float32 (B, T n, HV, 1): what each step adds to a_log's gradient.
  View d_a_log;
  /// float32 (checkpoints, HV, K, V).
  View checkpoints;
  i32 batch_size;
  Phase phase;
};

/// A result whose rows are to be zeros outside the sequences.
struct Margined {
  View view;
  i32 rows_per_token, heads, columns, element_bytes;
};

inline constexpr int kMarginWarps = 8;

struct MarginParameters {
  Batch batch;
  Margined results[6];
  i32 count;
};

/// Shared memory holds each staged step as floats: `key_rows` rows of K, then `value_rows` of V.
constexpr int staging_bytes(const Config& config, int key_rows, int value_rows) {
  return 4 * kStagedSteps * (key_rows * padded(config.keys) + value_rows * padded(config.values));
}
constexpr int forward_shared_bytes(const Config& config) { return staging_bytes(config, 4, 1); }
constexpr int backward_shared_bytes(const Config& config) { return staging_bytes(config, 5, 3); }

}  // namespace treadle::recurrent
