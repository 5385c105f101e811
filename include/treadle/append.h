#pragma once

#include <optional>

#include "treadle/tensor.h"

namespace treadle {

/// Turns pairs (x, y) among a head's first R columns into (x cos - y sin, x sin + y cos).
struct Rotary {
  /// (positions, R / 2), of one float type. A position outside them is clamped.
  Tensor cos, sin;
  /// Pair i is columns 2i and 2i + 1, rather than i and i + R / 2.
  bool interleaved = false;
  /// int32 or int64, read on the device: (B), the position of each sequence's first new row, or
  /// (B, rows), that of every row. Unset means that a row's position is its place in the cache.
  std::optional<Tensor> positions = {};
  /// Queries (B, Hq, Sq, Dqk) in K's type, to rotate as well.
  std::optional<Tensor> q = {};
  /// Like `positions`, where those of Q differ.
  std::optional<Tensor> q_positions = {};
};

struct AppendInputs {
  /// The new rows, (B, Hk, S, Dqk) and (B, Hv, S, Dv), of one float type. Both are dense, or both
  /// ragged with offsets that do not decrease.
  Tensor k, v;
  /// Inputs of the graph, written in place, in K's type or in one FP8 type. Operations added later
  /// see the new rows. A row outside the cache, or whose page is outside the pool, is dropped.
  Tensor k_cache, v_cache;
  /// int32 or int64 (B), read on the device: the row of the cache where each sequence continues.
  Tensor kv_lengths;
};

struct AppendOptions {
  /// As in AttentionOptions.
  std::optional<Tensor> k_page_table = {};
  std::optional<Tensor> v_page_table = {};
  /// As in AttentionOptions. An FP8 cache gets value / descale, rounded and saturated.
  std::optional<Tensor> k_descale = {};
  std::optional<Tensor> v_descale = {};
  /// Applies to K.
  std::optional<Rotary> rotary = {};
};

/// Each is computed only if it is marked as an output or read by another operation.
struct AppendResult {
  /// `kv_lengths` plus the number of new rows, dropped ones included.
  Tensor kv_lengths;
  /// Present if `Rotary::q` is, and ragged if that is. Rows of no sequence are left alone.
  std::optional<Tensor> q;
};

}  // namespace treadle
