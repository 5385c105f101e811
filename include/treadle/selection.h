// Scoring keys, choosing the best, and attending to the chosen: DeepSeek's indexer and native
// sparse attention. Q is (B, Sq, H, D) and K is (B, Sk, G, D), where G divides H. The H / G
// adjacent heads of Q that share a head of K are a group.
#pragma once

#include <cstdint>
#include <optional>

#include "treadle/tensor.h"

namespace treadle {

/// The k highest of each row, in order of index. Ties go to the lower index, NaN is the highest,
/// and minus infinity is never chosen.
struct TopK {
  /// int32. Spare slots come last, and hold -1.
  Tensor indices;
  /// In the type of the scores. Spare slots hold minus infinity.
  Tensor values;
};

/// Which keys each query sees. There are N sequences; the tensors are int32 or int64, and their
/// entries are clamped on the device. Keys are counted from the start of their sequence.
struct VisibleKeys {
  /// Query i sees key j only if j < (position + i + 1) / ratio.
  bool causal = true;
  /// The tokens that a key stands for.
  std::int64_t ratio = 1;
  /// (N): the position of each sequence's first query. Unset, it is 0.
  std::optional<Tensor> q_positions = {};
  /// (N): the keys in use.
  std::optional<Tensor> kv_lengths = {};
  /// (N + 1), both or neither: the bounds of sequences packed in a batch of one. They must not
  /// decrease. A query outside them sees nothing.
  std::optional<Tensor> q_offsets = {};
  std::optional<Tensor> kv_offsets = {};
};

/// A key's score is a sum over a group's heads. Exactly one of `weights` and `lse` is set.
struct KeyScoreInputs {
  Tensor q, k;
  /// (B, Sq, H). The terms are `scale * weight * ReLU(q . k)`, and a hidden key scores minus
  /// infinity.
  std::optional<Tensor> weights = {};
  /// (B, Sq, H). The terms are `exp(scale * q . k - lse)`, or 0 where the LSE is infinite, and a
  /// hidden key scores 0.
  std::optional<Tensor> lse = {};
  /// (B, Sq, H) and (B, Sk, G), never negative: what the rows of Q and K are multiplied by. Only
  /// with `weights`.
  std::optional<Tensor> q_descale = {};
  std::optional<Tensor> k_descale = {};
  /// int32 (B, Sq, G, n): the keys to score, in place of all. One out of range is hidden.
  std::optional<Tensor> indices = {};
};

struct KeyScoreOptions {
  VisibleKeys visible = {};
  double scale = 1;
  /// The keys that get a score; any more are hidden. Unset, it is Sk.
  std::optional<std::int64_t> max_kv_length = {};
  /// So many adjacent keys share a score, which is the sum of theirs. Only with `lse`.
  std::int64_t pool = 1;
};

/// Scores that do not compete. With a causal mask, nor does a pool that is partly hidden by it.
struct ReservedScores {
  std::int64_t first = 0;
  /// The last that the causal mask leaves.
  std::int64_t last = 0;
};

struct KeyScoreGradients {
  Tensor q, k, weights;
};

struct SelectedAttentionInputs {
  Tensor q, k, v;
  /// int32 (B, Sq, G, n): the blocks of keys that each group of each query attends to. One out of
  /// range adds nothing, and nor does a repeat.
  Tensor blocks;
};

struct SelectedAttentionOptions {
  VisibleKeys visible = {};
  std::int64_t block_size = 64;
  /// Unset, it is 1 / sqrt(D).
  std::optional<double> scale = {};
};

struct SelectedAttentionResult {
  /// (B, Sq, H, Dv). A row that sees no key is 0.
  Tensor output;
  /// (B, Sq, H), float32 or float64. Minus infinity for a row that sees no key.
  Tensor lse;
};

struct SelectedAttentionGradients {
  Tensor q, k, v;
};

}  // namespace treadle
