// What the host passes to the backward kernels of sparse attention, and what is compiled in.
//
// Queries go in rounds, and the workspace holds one round's dS and terms of dKV:
//
//   kernel    tile                            gives
//   terms     128 slots of a query            dS, and each slot's term dS^T Q + P^T dO
//   queries   a query's heads, by a piece     dQ = dS KV
//   keys      a row of KV                     the sum of its terms, in the queries' order
//
// Adding the terms atomically in fp32 would move as many bytes, and the bits would vary. The first
// two kernels have the stages of attention_wide/backward_config.h.
#pragma once

#include "attention/backward_parameters.h"
#include "attention_wide/backward_config.h"
#include "tile/integers.h"
#include "tile/tensor_map.h"

namespace treadle::attention::sparse_backward {

using wide_backward::kStep;
using wide_backward::kThreads;
using wide_backward::kTileRows;

inline constexpr int kMostHeads = 128;

struct Config {
  Scalar element;
  /// Rounded up to a multiple of 16.
  int heads;
  int qk_size, v_size;

  /// Of dQ.
  [[nodiscard]] constexpr wide_backward::Pieces pieces() const { return {qk_size, 256}; }
};

/// A (token, head, column) or (row, column) tensor of 16-bit elements.
struct Rows {
  tile::u16* data;
  i64 stride, head_stride;

  [[nodiscard]] tile::u16* at(i64 row, i32 head = 0) const {
    return data + row * stride + head * head_stride;
  }
};

/// Which rows of KV a round's queries name. Tokens count from the round's first.
struct Selection {
  const i32* indices;
  i64 token_stride, slot_stride;
  tile::Integers lengths;
  Rows kv;
  i32 first_token, tokens, slots, keys;

  [[nodiscard]] i32 length(i32 token) const {
    if (lengths.data == nullptr) return slots;
    return static_cast<i32>(tile::clamp<i64>(lengths[first_token + token], 0, slots));
  }
  [[nodiscard]] i32 index(i32 token, i32 slot, i32 length) const {
    return slot < length ? indices[(first_token + token) * token_stride + slot * slot_stride] : -1;
  }
  [[nodiscard]] bool has(i32 index) const {
    return static_cast<u32>(index) < static_cast<u32>(keys);
  }
  /// Each query has this many tiles of rows in the workspace.
  [[nodiscard]] i32 tiles() const { return tile::ceil_div(slots, kTileRows); }
};

/// How a query names a key. Slots with the same key have the same term, so one stands for all.
struct alignas(8) Mark {
  i32 count;
  u32 slot;
};

/// By key, and then by token of the round. All are 0 between rounds.
struct Marks {
  Mark* data;
  i32 pitch;
};

struct StatisticsParameters {
  Rows output, output_gradient;
  const float* lse;
  i64 lse_token_stride, lse_head_stride;
  HeadValues sinks;
  i32 tokens, heads;
  /// By token, then by each of the configuration's heads. Their LSE includes the sink.
  QueryStatistics* statistics;
  Mark* marks;
  i64 mark_count;
  /// If not null, the kernel for dSink writes here.
  void* sinks_gradient;
  i64 sinks_gradient_stride;
};

struct TermsParameters {
  /// (column, head, token), and in the workspace (head, slot, token) and (column, slot, token).
  tile::TensorMap q, output_gradient, score_gradients, terms;
  Selection selection;
  const QueryStatistics* statistics;
  Marks marks;
  float scale;
};

struct QueriesParameters {
  tile::TensorMap score_gradients;
  Selection selection;
  Rows gradient;
  i32 heads;
};

struct KeysParameters {
  Selection selection;
  Marks marks;
  const tile::u16* terms;
  /// (keys, columns), from one round to the next.
  float* sums;
  Rows gradient;
  bool is_first, is_last;
};

}  // namespace treadle::attention::sparse_backward
