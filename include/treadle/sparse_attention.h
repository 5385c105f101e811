// DeepSeek's sparse attention. Each query names the rows of one table that it attends to. All its
// heads share them, and each row is both a key and, in its first columns, a value.
#pragma once

#include <cstdint>
#include <optional>

#include "treadle/tensor.h"

namespace treadle {

struct SparseAttentionInputs {
  /// (T, H, D), of any float type.
  Tensor q;
  /// (Tkv, D), in the type of q. The forward pass also takes float8_e4m3.
  Tensor kv;
  /// int32 (T, K). An index outside `kv` is skipped, and one that repeats counts each time.
  Tensor indices;
  /// int32 or int64 (T): how many of its indices each query uses. Clamped to 0 and K.
  std::optional<Tensor> lengths = {};
  /// (H), of any float type: one more logit for each head, whose value is 0.
  std::optional<Tensor> sinks = {};
  /// With FP8 rows, float32 (Tkv, N): factors for N equal runs of the columns of `kv`.
  std::optional<Tensor> kv_scales = {};
  /// With FP8 rows, (Tkv, R) in the type of q: each row's last R columns, which `kv` then lacks.
  std::optional<Tensor> kv_tail = {};
};

struct SparseAttentionOptions {
  /// Unset means 1 / sqrt(D).
  std::optional<double> scale = {};
  /// The columns that are values. Unset means D, or 512 if D is larger.
  std::optional<std::int64_t> v_size = {};
  /// The leading slots that `indexer_lse` covers.
  std::int64_t indexer_topk = 0;
};

/// The statistics are (T, H), in float32 or for float64 inputs in float64. They leave the sink out,
/// and each is computed only if it is an output or another operation reads it. A query with no
/// valid index has an output of 0, LSEs of +inf and a maximum of -inf.
struct SparseAttentionResult {
  /// (T, H, v_size).
  Tensor output;
  Tensor lse, row_max, indexer_lse;
};

/// What the backward pass needs besides the forward pass's inputs.
struct SparseAttentionBackwardInputs {
  Tensor output, lse, output_gradient;
};

/// They are the same in every run. Rows of `kv` that no query names get 0.
struct SparseAttentionGradients {
  Tensor q, kv;
  /// Present if the forward pass had sinks.
  std::optional<Tensor> sinks = {};
};

}  // namespace treadle
