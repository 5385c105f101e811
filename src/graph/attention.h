#pragma once

#include <cstdint>
#include <numeric>
#include <optional>
#include <string_view>
#include <vector>

#include "graph/score_step.h"
#include "treadle/attention.h"
#include "treadle/tensor.h"

namespace treadle::graph {

/// A validated tensor as an engine sees it. Strides are filled in, and are 0 where the dim is 1
/// (except the row stride of a ragged tensor, which measures its offsets).
struct Operand {
  /// Index into the addresses an executable is given.
  int id = -1;
  DataType type = DataType::kFloat32;
  std::vector<std::int64_t> dims;
  std::vector<std::int64_t> strides;
};

struct RaggedOperand {
  Operand offsets;
  std::int64_t multiplier = 1;
  std::optional<std::int64_t> total_rows;
};

/// A (batch, head, row[, column]) tensor that may be packed.
struct SequenceOperand : Operand {
  std::optional<RaggedOperand> ragged;
  /// Rank 2, (B, pages). Only K and V of a forward pass have one, and are then not ragged: their
  /// dims are (pages, head, slot, column).
  std::optional<Operand> page_table = {};
  /// Where each sequence's entries start, if the table is ragged.
  std::optional<RaggedOperand> table_offsets = {};
};

struct DropoutOperands {
  /// Above 0 and below 1.
  double probability = 0;
  /// Rank 1, with one element.
  Operand seed, offset;
};

/// Rank 4, or rank 5 if it is in tiles.
struct BlockScaleOperand : Operand {
  bool along_sequence = false;
};

/// A validated mask plan. Each tensor has rank 4: (B or 1, heads, rows, items).
struct MaskOperands {
  Operand by_queries;
  /// Only in a backward pass.
  std::optional<Operand> by_keys;
  /// The intervals or the bits.
  std::optional<Operand> detail;
  bool has_bits = false;
  /// Whether the rows are those of a packed batch. Q, or K, is then ragged and counts tokens.
  bool packed_queries = false, packed_keys = false;
  std::int64_t block_size = 0;

  /// They divide the query heads.
  [[nodiscard]] std::int64_t heads() const { return by_queries.dims[1]; }
};

inline constexpr int kMostScoreSteps = 256;
inline constexpr int kMostScoreTensors = 8;
inline constexpr int kMostScoreHostScalars = 16;

/// A validated score function.
struct ScoreProgram {
  /// Each comes after its arguments.
  std::vector<ScoreStep> steps;
  int result = 0;
  std::optional<int> gradient;
  /// Rank 4, and broadcast to the scores.
  std::vector<Operand> tensors, host_scalars;
};

/// A validated attention node, with every default resolved. Batch, head counts and sequence
/// extents are below 2^30.
struct AttentionProblem {
  static constexpr std::string_view kName = "attention";

  SequenceOperand q, k, v, output;
  std::optional<SequenceOperand> lse;
  /// They have the layout of `lse`. If LSE itself is not wanted, `lse` names one of them, so an
  /// engine writes them after it.
  std::optional<SequenceOperand> row_max, row_sum;
  /// Rank 1, as are the ragged offsets.
  std::optional<Operand> q_lengths, kv_lengths;
  /// Rank 4, (B or 1, Hq or 1, Sq or 1, Skv or 1).
  std::optional<Operand> bias;
  /// Rank 2, (B or 1, Hq).
  std::optional<Operand> alibi_slopes;
  /// Rank 1.
  std::optional<Operand> sinks;

  double scale = 1;
  /// At most one of these two is set.
  std::optional<double> softcap;
  std::optional<ScoreProgram> score_function;
  Diagonal diagonal = Diagonal::kBottomRight;
  /// Causal attention has `window_right` 0. Neither is negative.
  std::optional<std::int64_t> window_left, window_right;
  bool fill_unused_rows = false;
  std::optional<DropoutOperands> dropout;
  std::optional<MaskOperands> mask;
  /// With it there is no LSE, bias, ALiBi, sink, soft cap, score function, dropout or FP8.
  std::optional<double> silu_divisor;

  /// Skv if K or V is paged. No table holds fewer rows, and it is 0 if a pool is empty.
  std::optional<std::int64_t> paged_extent;
  /// Rank 1.
  std::optional<Operand> kv_starts;
  /// float32 of rank 2, (B or 1, Hk or 1) and (B or 1, Hv or 1). Only where K and V are FP8.
  std::optional<Operand> k_descale, v_descale;
  bool batch_invariant = false;
  std::optional<SequenceOperand> qv;

  // Only where Q is FP8. K and V then have its type, and O is FP8, float16 or bfloat16.

  /// float32 of rank 2, (B or 1, a divisor of Hq).
  std::optional<Operand> q_descale;
  /// float32 of rank 1, with one element. The amaxes are results, and arrive dirty.
  std::optional<Operand> weight_scale, weight_descale, output_scale, output_amax, weights_amax;

  // Only the engine that converts is asked about a problem with any of these.

  std::optional<BlockScaleOperand> q_block_scales, k_block_scales, v_block_scales;
  bool simulates_nvfp4 = false;

  /// Set only by that engine, for the engines "sm90" and "cpu". The weights are rounded to this
  /// type before they meet V or dO: to FP8 after `weight_scale`, which they keep, or to
  /// float4_e2m1fn as NVFP4. A forward pass takes only the latter, and finds its LSE already in
  /// `lse`.
  std::optional<DataType> weight_rounding;

  [[nodiscard]] std::int64_t batch() const { return q.dims[0]; }
  [[nodiscard]] std::int64_t heads() const { return q.dims[1]; }
  [[nodiscard]] std::int64_t q_extent() const { return q.dims[2]; }
  [[nodiscard]] std::int64_t kv_extent() const { return paged_extent.value_or(k.dims[2]); }
  [[nodiscard]] std::int64_t qk_size() const { return q.dims[3]; }
  [[nodiscard]] std::int64_t v_size() const { return v.dims[3]; }
  /// Query heads in a row that share their head of K, of V and of the mask plan.
  [[nodiscard]] std::int64_t sharing_heads() const {
    const std::int64_t of_cache = std::gcd(heads() / k.dims[1], heads() / v.dims[1]);
    return mask ? std::gcd(of_cache, heads() / mask->heads()) : of_cache;
  }
};

struct AttentionBackwardProblem {
  static constexpr std::string_view kName = "attention backward";

  /// Its `output` and `lse` are inputs here, and `lse` is present. Its `fill_unused_rows` is false.
  /// With `silu_divisor` it has no `lse`, and its `output` is `output_gradient`.
  AttentionProblem forward;
  SequenceOperand output_gradient;
  std::optional<SequenceOperand> lse_gradient;
  SequenceOperand q_gradient, k_gradient, v_gradient;
  /// With the dims and types of `forward.bias` and `forward.sinks`.
  std::optional<Operand> bias_gradient, sinks_gradient;
  /// Set only if a gradient is ragged. Each ragged one then has token offsets and `total_rows`.
  bool fill_unused_rows = false;
  bool deterministic = false;

  /// Only where Q is FP8, and like `forward.output_scale`.
  std::optional<Operand> output_descale, output_gradient_descale;
  std::optional<Operand> score_gradient_scale, score_gradient_descale, score_gradient_amax;
  std::optional<Operand> q_gradient_scale, k_gradient_scale, v_gradient_scale;
  std::optional<Operand> q_gradient_amax, k_gradient_amax, v_gradient_amax;
  /// Like `forward.weight_rounding`, for the gradient at Q K^T and `score_gradient_scale`. Those
  /// two engines also raise `score_gradient_amax`, which is then not dirty.
  std::optional<DataType> score_gradient_rounding;
};

inline const AttentionProblem& forward_of(const AttentionProblem& problem) { return problem; }
inline const AttentionProblem& forward_of(const AttentionBackwardProblem& problem) {
  return problem.forward;
}

}  // namespace treadle::graph
