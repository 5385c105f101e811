// What the host tells the kernels of the causal convolutions.
#pragma once

#include "tile/scalars.h"

namespace treadle::causal_conv {

using tile::BFloat16, tile::Float16, tile::i64, tile::u16, tile::u32, tile::u64;

inline constexpr int kWarpThreads = 32;
/// The most taps of one filter that a thread holds.
inline constexpr int kMostTaps = 8;
inline constexpr int kTotalsThreads = 512;

enum class Type { kFloat32, kFloat16, kBFloat16, kInt32, kInt64 };

/// A tensor as (batch or sequence, channel, token or tap). `data` is null if it is absent.
struct View {
  void* data;
  i64 batch_stride, channel_stride, token_stride;
  Type type;

  [[nodiscard]] constexpr bool exists() const { return data != nullptr; }
  [[nodiscard]] constexpr i64 offset(i64 batch, i64 channel, i64 token) const {
    return batch * batch_stride + channel * channel_stride + token * token_stride;
  }
};

/// A bit for each of 32 tokens, the first in bit 0.
struct alignas(8) Marks {
  /// The token does not see those before it.
  u32 starts;
  /// It belongs to no sequence, or the kernel for states differentiates it.
  u32 skipped;
};

/// How patches are dealt out. A team of lanes takes a run of them, side by side along the tokens.
struct Deal {
  int lane_bits;
  /// Turns of each team.
  int steps;
  /// In each batch entry.
  int runs;
  int channel_groups;
  /// Rows start at any offset, so each shifts its patches to where its stores are aligned.
  bool shifts;
};

struct Parameters {
  View x, weight, bias, mixer, state, output_gradient, final_state_gradient;
  View output, final_state;
  View x_gradient, weight_gradient, bias_gradient, mixer_gradient, state_gradient;
  /// Integers: ids, offsets or slots, whichever there are.
  View indices;

  int batch, channels, tokens;
  int width, mixer_width;
  /// For an update, the slots.
  int sequences, state_length;
  bool silu, has_offsets;
  Deal deal;

  /// (batch, words()).
  Marks* marks;
  /// (partial_rows, sums(), channels): a row for each run, and then for each sequence with a state.
  float* partials;
  i64 partial_rows;
  /// The gradients before the activation. Of all tokens, for a wide filter.
  View slopes;
  /// (sequences, width - 1, channels): those of the tokens that see a state.
  float* head_slopes;

  [[nodiscard]] constexpr int words() const { return tile::ceil_div(tokens, 32); }
  /// Rows of x and of the weight for each channel.
  [[nodiscard]] constexpr int projections() const { return mixer_width > 0 ? 3 : 1; }
  /// For each channel: the weight's taps, the mixer's, and the bias.
  [[nodiscard]] constexpr int sums() const { return projections() * width + mixer_width + 1; }
};

/// What is compiled into a kernel that works on patches.
struct Config {
  /// Whether a vector holds tokens of one channel, rather than channels of one token.
  bool along_tokens = false;
  /// Of a patch. Along the tokens it has one channel.
  int channels = 1;
  int tokens = 8;
  /// Patches that a thread loads before it computes any.
  int patches = 1;
  /// Of a kernel that holds its filters whole.
  int width = 0;
  int mixer_width = 0;
  bool silu = false;
  /// Whether there are `marks`.
  bool marked = false;
  int threads = 128;
  /// Whether the filters follow one another without gaps, so that several load as one.
  bool dense_weight = false;
};

}  // namespace treadle::causal_conv
