// What the host hands to the chunked delta-rule kernels, and what they hand to each other.
#pragma once

#include "delta_rule/batch.h"
#include "delta_rule/config.h"
#include "tile/row_window.h"
#include "tile/tensor_map.h"

namespace treadle::delta_rule {

/// Where one head's rows of a chunk begin.
struct Origin {
  i32 batch, row, head;
};

/// A chunk's rows are reached by 32-bit offsets from its first.
inline constexpr i64 kMostRowStride = 1 << 24;

/// A (batch, row, head, column) tensor whose columns are adjacent. One that is absent has no data.
struct Strided {
  void* data;
  i64 batch, row, head;
  Type type;

  [[nodiscard]] constexpr i64 offset(const Origin& of) const {
    return of.batch * batch + of.row * row + of.head * head;
  }
};

/// The inputs other than the state, or their gradients.
struct Tensors {
  Strided q, k, v, beta, decay, write, a_log, dt_bias;
};

enum class DecayActivation : i32 { kNone, kSoftplus, kBoundedSigmoid };

struct Problem {
  Batch batch;
  i32 value_heads;
  /// Value heads for each head of Q and K.
  i32 group;
  Tensors inputs;
  float scale;
  bool normalizes;
  DecayActivation decay_activation;
  float lower_bound;
  /// Beta is this times the sigmoid of its input, or the input itself if this is 0.
  float beta_range;
};

/// What the scan needs of a chunk, beside tiles.
struct ScanFactors {
  /// R = write V - erase (E S), by step.
  float write[kChunk], erase[kChunk];
  /// Of Q S, by `Chunk::output_place`.
  float read[kChunk];
  /// Of the state over the whole chunk, by channel. A decay per head has only the first.
  float decay[kMostKeySize];
};

/// By step. A decay per channel is in the tiles, and counts as 1 here.
struct StepFactors {
  /// The base-2 logarithm of the decay since the chunk began.
  float logarithm[kChunk];
  /// Reciprocal lengths, or 1.
  float key_norm[kChunk], query_norm[kChunk];
  /// After its activation; 1 if it is per channel.
  float beta[kChunk];
  float write[kChunk];
  /// What raw rows are multiplied by to meet the state on entry, and to reach it on exit.
  float query_entry[kChunk], key_entry[kChunk], key_exit[kChunk];
};

/// In the workspace, one of each for every slot and value head. Tiles are 64 plain rows.
struct Prepared {
  ScanFactors* factors;
  /// K' and P'.
  void* keys;
  void* scores;
  /// Q, E and V times their gates, where those are per channel.
  void* queries;
  void* erasers;
  void* values;
  /// The backward pass alone has these. T is the packed blocks of its lower triangle.
  StepFactors* step_factors;
  u32* inverse;
};

/// What a scan leaves for the gradients, in packed blocks whose rows are value columns.
struct Saved {
  /// The state that the scan brings to each chunk, by block of channels and then of value columns.
  u32* states;
  /// R or its gradient, by block of value columns and then of steps.
  u32* residuals;
};

struct PrepareParameters {
  Problem problem;
  Prepared prepared;
};

/// float32 states of (sequence or segment, head, channel, value column).
struct States {
  float* data;
  i64 index, head, channel, column;
};

/// What the scan and the composition share.
struct Segments {
  Batch batch;
  i32 value_heads;
  /// In steps. It is a multiple of the chunk.
  i32 span;
  /// Either may be absent. The reverse scan starts from the final state's gradient.
  States first, last;
  /// Where each sequence's state is in a pool of `pool_size`, if there is a pool.
  Integers pool_slots;
  i32 pool_size;
  /// Of a batch that is cut. Each segment's U, and from `Config::identity_column` its M. The
  /// composition replaces U by the state that the segment starts from.
  States transitions;

  /// -1 if the sequence has no state.
  [[nodiscard]] i32 state_index(i32 sequence) const {
    if (pool_slots.data == nullptr) return sequence;
    const i64 slot = pool_slots[sequence];
    return slot >= 0 && slot < pool_size ? static_cast<i32>(slot) : -1;
  }
};

struct TileRows {
  tile::TensorMap map;
  tile::RowWindow window;
  i64 batch, head;
};

template <class Source>
struct ScanParametersOf {
  Source erasers, queries, keys, scores;
  /// V, or in reverse the output's gradient.
  Source values;
  Source output;
  Segments segments;
  const ScanFactors* factors;
  Saved saved;
  i32 group;
  /// Warpgroups at work in a block, and blocks for each segment and head.
  i32 consumers, column_groups;
  bool finds_transitions;
};
using ScanParameters = ScanParametersOf<TileRows>;
using PortableScanParameters = ScanParametersOf<Strided>;

struct ComposeParameters {
  Segments segments;
  bool is_reverse;
};

struct GradientParameters {
  Problem problem;
  Prepared prepared;
  Saved forward, reverse;
  Strided output_gradient;
  Tensors gradients;
  /// With a_log or dt_bias: `Config::gate_sums` numbers for each slot, value head and warp.
  float* gate_sums;
  /// Of the portable kernel: `key_sum_bytes` for each block.
  u32* key_sums;
};

}  // namespace treadle::delta_rule
