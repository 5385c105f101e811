#pragma once

#include <cstdint>
#include <optional>

#include "treadle/mask.h"
#include "treadle/tensor.h"

namespace treadle {

/// Which key lies on the diagonal of query i: key i, or key i + kv_length - q_length.
enum class Diagonal { kTopLeft, kBottomRight };

/// Drops each weight after the softmax, and scales the rest by 1 / (1 - probability). The mask
/// follows from the two numbers and the weight's batch entry, head, query and key, on every engine.
struct Dropout {
  /// At least 0 and below 1.
  double probability = 0;
  /// One int64 or int32 each, read on the device.
  Tensor seed, offset;
};

/// What becomes of each scaled score, compiled into the kernels. Both tensors are made by
/// `Graph::pointwise` from `Graph::score`, its `Graph::index` along any axis, constants, host
/// scalars and tensors that broadcast to (B, Hq, Sq, Skv). Those tensors get no gradient.
struct ScoreFunction {
  /// The new score. -inf hides the key.
  Tensor result;
  /// The gradient at the old score, which may also use `Graph::score_gradient`. Unset means that it
  /// is derived. A gradient of 0, as at a hidden key, stays 0.
  std::optional<Tensor> gradient = {};
};

/// The scales of an MXFP8 tensor (B, H, S, D): a float8_e8m0fnu for each run of 32 elements.
struct BlockScales {
  /// (B, H, S, ceil(D / 32)), or (B, H, ceil(S / 32), D) along the sequence. Or, with five dims, in
  /// the tiles of `ScaleLayout::kSwizzled`: (B, H, ceil(S / 128), ceil(D / 128), 512).
  Tensor scales;
  bool along_sequence = false;
};

/// Options of softmax attention over Q (B, Hq, Sq, Dqk), K (B, Hk, Skv, Dqk), V (B, Hv, Skv, Dv).
/// Scores pass through the scale, soft cap or score function, bias, ALiBi and masks, in that order.
struct AttentionOptions {
  /// Unset means 1 / sqrt(Dqk).
  std::optional<double> scale = {};
  /// Hides every key right of the diagonal, whatever `window_right` says.
  bool causal = false;
  Diagonal diagonal = Diagonal::kBottomRight;
  /// Visible keys on each side of the diagonal, not counting it. Unset means all.
  std::optional<std::int64_t> window_left = {};
  std::optional<std::int64_t> window_right = {};
  /// Positive. Scores become softcap * tanh(score / softcap).
  std::optional<double> softcap = {};
  std::optional<ScoreFunction> score_function = {};
  /// int32 or int64 (B), read on the device and clamped to the tensors. Unset means the whole
  /// extent, or for a ragged Q or K the distance to the next offset.
  std::optional<Tensor> q_lengths = {};
  std::optional<Tensor> kv_lengths = {};
  /// Broadcasts to (B, Hq, Sq, Skv). A float type is added; kBool keeps a score where true.
  std::optional<Tensor> bias = {};
  /// Any float type, (Hq) or (B, Hq). Adds -slope * |distance from the diagonal|.
  std::optional<Tensor> alibi_slopes = {};
  /// Any float type, (Hq). One more logit for each row, unscaled and with no value.
  std::optional<Tensor> sinks = {};
  /// Writes O = 0 and LSE = -inf to the rows of ragged results that no sequence uses; otherwise
  /// they are left alone. The results must share one offset tensor that counts tokens, and give
  /// the same `total_rows`.
  bool fill_unused_rows = false;
  std::optional<Dropout> dropout = {};

  // For KV caches, which have no backward pass.

  /// int32 or int64 (B, pages), read on the device. With a table, K or V is a pool of pages
  /// (pages, H, page size, D), and row j of sequence b is slot j % page size of the page
  /// table[b, j / page size]. Entries past a length are not followed; others are clamped to the
  /// pool. A table of dims (B, 1, pages, 1) may be ragged, which costs a small kernel.
  std::optional<Tensor> k_page_table = {};
  std::optional<Tensor> v_page_table = {};
  /// With a page table: Skv, where that is less than the tables hold.
  std::optional<std::int64_t> max_kv_length = {};
  /// int32 or int64 (B), read on the device: rows of left padding, which are never read. They count
  /// in `kv_lengths`, and key 0 is the row after them.
  std::optional<Tensor> kv_starts = {};
  /// For FP8 K and V, which stand for their values times these. float32, with one element or with
  /// dims (Hk) or (B, Hk), and the same with Hv. Unset means 1.
  std::optional<Tensor> k_descale = {};
  std::optional<Tensor> v_descale = {};
  /// Gives a sequence the same bits whatever else is in the batch, and whatever the extents and
  /// the page size, at some cost in time.
  bool batch_invariant = false;
  /// (B, Hq, Sq, Dv), packed like Q: a second query, whose product with V is added to Q K^T. This
  /// is latent attention (MLA). The default scale is then 1 / sqrt(Dqk + Dv).
  std::optional<Tensor> qv = {};

  // For an FP8 Q, whose type K and V then share. Their descales above have a backward pass here.

  /// Like `k_descale`, for any number of heads that divides Hq.
  std::optional<Tensor> q_descale = {};
  /// One float32 each, 1 if unset. An engine may round weight * `weight_scale` to Q's type, and the
  /// backward pass does if it is set. Rounded or not, it is then multiplied by `weight_descale`.
  std::optional<Tensor> weight_scale = {};
  std::optional<Tensor> weight_descale = {};
  /// One float32, which multiplies O before it is stored. The backward pass ignores these two.
  std::optional<Tensor> output_scale = {};
  /// float16, bfloat16 or an FP8 type, which saturates. Unset means bfloat16.
  std::optional<DataType> output_type = {};
  /// For tensors that are neither ragged nor paged. They multiply the values, as a descale does.
  std::optional<BlockScales> q_block_scales = {};
  std::optional<BlockScales> k_block_scales = {};
  std::optional<BlockScales> v_block_scales = {};

  /// For training a model that will run in NVFP4. Q, K and V, which are float16 or bfloat16, and
  /// the weights are each rounded to it along their last axis. Gradients pass straight through.
  bool simulate_nvfp4 = false;

  /// From `Graph::plan_mask`. It hides keys as the other masks do, and together with them.
  std::optional<MaskPlan> mask = {};
  /// Positive. This is HSTU: there is no softmax, and each weight is SiLU(score) / `silu_divisor`.
  /// Of the steps after the scale, only the masks then apply. There is no LSE, and the backward
  /// pass does not look at `output` and `lse`.
  std::optional<double> silu_divisor = {};
};

struct AttentionResult {
  /// (B, Hq, Sq, Dv) in Q's type or `output_type`, by default in Q's dimension order. 0 where a row
  /// sees no key.
  Tensor output;
  /// (B, Hq, Sq): natural-log log-sum-exp of each row, sink included. float32, or float64 for
  /// float64 inputs. Computed only if marked as an output.
  Tensor lse;
};

/// LSE = max + log(sum): each row's largest score or sink, and its sum of exp(score - max). They
/// are -inf and 0 where LSE is -inf. Each has LSE's dims and type, and is computed only if it is
/// used. Those of the three that are used must have one layout.
struct SoftmaxTerms {
  Tensor max, sum;
};

/// The largest magnitudes of FP8 attention, from which the next step's scales are chosen. Each is
/// float32 (1, 1, 1, 1), leaves out padding, and is computed only if it is used.
struct AttentionAmax {
  /// Of O before `output_scale`.
  Tensor output;
  /// Of the softmax's results, a sink's among them, times 1 / (1 - the dropout probability).
  Tensor weights;
};

/// What a forward pass read and wrote, and the gradients that arrive at its results.
struct AttentionBackwardInputs {
  Tensor q, k, v, output, lse;
  Tensor output_gradient;
  std::optional<Tensor> lse_gradient = {};
  /// Gives the same bits on every run, at some cost in time.
  bool deterministic = false;

  // For an FP8 Q. `output` and `output_gradient` are then float16, bfloat16 or FP8, and the
  // gradients are those of the descaled values. Each tensor is one float32, 1 if unset.

  std::optional<Tensor> output_descale = {};
  std::optional<Tensor> output_gradient_descale = {};
  /// If the scale is set, the gradient at Q K^T is multiplied by it and rounded to the type of
  /// `output_gradient`, or of Q if that is not FP8. Then it is multiplied by the descale.
  std::optional<Tensor> score_gradient_scale = {};
  std::optional<Tensor> score_gradient_descale = {};
  /// These multiply the gradients before they are stored.
  std::optional<Tensor> q_gradient_scale = {};
  std::optional<Tensor> k_gradient_scale = {};
  std::optional<Tensor> v_gradient_scale = {};
  /// Of those three gradients, like `output_type`.
  std::optional<DataType> gradient_type = {};
};

/// Each has the dims of its input, and its type or `gradient_type`. Rows past a length get 0, and
/// so, with `fill_unused_rows`, do the rows of ragged gradients that no sequence uses.
struct AttentionGradients {
  Tensor q, k, v;
  /// Present if the options have an additive bias, or sinks. Computed only if marked as outputs.
  std::optional<Tensor> bias, sinks;
};

/// Like `AttentionAmax`, of each gradient before its scale. That of `scores` is at Q K^T.
struct GradientAmax {
  Tensor q, k, v, scores;
};

}  // namespace treadle
