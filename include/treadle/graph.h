#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "treadle/append.h"
#include "treadle/attention.h"
#include "treadle/causal_conv.h"
#include "treadle/conv.h"
#include "treadle/delta_rule.h"
#include "treadle/matmul.h"
#include "treadle/norm.h"
#include "treadle/plan.h"
#include "treadle/pointwise.h"
#include "treadle/quantization.h"
#include "treadle/routing.h"
#include "treadle/selection.h"
#include "treadle/sparse_attention.h"
#include "treadle/tensor.h"

namespace treadle {

/// A description of a computation. Shapes are neither checked nor inferred until `validate`.
class Graph {
 public:
  Graph();
  Graph(Graph&& other) noexcept;
  Graph& operator=(Graph&& other) noexcept;
  ~Graph();

  Tensor input(TensorSpec spec);
  AttentionResult attention(Tensor q, Tensor k, Tensor v, const AttentionOptions& options = {});
  /// Two more results of a call of `attention`.
  SoftmaxTerms softmax_terms(const AttentionResult& attention);
  /// `options` must be those of the forward pass.
  AttentionGradients attention_backward(const AttentionBackwardInputs& inputs,
                                        const AttentionOptions& options = {});
  /// More results of either pass, with an FP8 Q.
  AttentionAmax attention_amax(const AttentionResult& attention);
  GradientAmax gradient_amax(const AttentionGradients& gradients);
  /// For `AttentionOptions::mask`.
  MaskPlan plan_mask(const MaskDescription& mask);
  /// float32 (B, Hq, Sq, Skv): 1 for each weight that attention's dropout keeps, and otherwise 0.
  Tensor dropout_mask(const Dropout& dropout, std::vector<std::int64_t> dims);
  /// The arguments of a `ScoreFunction`: the scaled score, and the gradient at the new one. They
  /// and what is made from them have no memory, and only `pointwise` and `index` take them.
  Tensor score();
  Tensor score_gradient();
  /// Writes new rows of K and V into their caches.
  AppendResult append_kv(const AppendInputs& inputs, const AppendOptions& options = {});
  /// Attention over the keys of 2 to 16 parts together, in the type of the first. A part's row is
  /// empty, and its output ignored, where its LSE is infinite.
  AttentionResult merge_attention(const std::vector<AttentionResult>& parts);

  /// DeepSeek's sparse attention.
  SparseAttentionResult sparse_attention(const SparseAttentionInputs& inputs,
                                         const SparseAttentionOptions& options = {});
  /// `inputs` and `options` must be those of the forward pass.
  SparseAttentionGradients sparse_attention_backward(const SparseAttentionInputs& inputs,
                                                     const SparseAttentionBackwardInputs& backward,
                                                     const SparseAttentionOptions& options = {});

  /// Linear attention: GDN, KDA, GDN-2 and GDP.
  DeltaRuleResult delta_rule(const DeltaRuleInputs& inputs, const DeltaRuleOptions& options = {});
  /// `inputs` and `options` must be those of the forward pass, whose states it recomputes.
  DeltaRuleGradients delta_rule_backward(const DeltaRuleInputs& inputs,
                                         const DeltaRuleResultGradients& gradients,
                                         const DeltaRuleOptions& options = {});

  /// LayerNorm, RMSNorm, and adaptive layer, instance and batch norm.
  NormResult norm(Tensor x, const NormOptions& options = {});
  NormGradients norm_backward(const NormBackwardInputs& inputs,
                              const NormBackwardOptions& options = {});

  /// Pointwise work on the result runs in the same kernel.
  Tensor matmul(Tensor a, Tensor b, const MatmulOptions& options = {});
  /// Multiplies each group of A's rows by its expert's matrix in B. It fuses as `matmul` does.
  Tensor grouped_matmul(Tensor a, Tensor b, Tensor offsets,
                        const GroupedMatmulOptions& options = {});
  /// The gradient at B of `grouped_matmul` for each group, when `b` is the gradient at its result.
  Tensor grouped_weight_gradient(Tensor a, Tensor b, Tensor offsets,
                                 const WeightGradientOptions& options = {});
  /// Takes kSum, kMin, kMax and kAbsMax. The rows of no group are not read.
  Tensor grouped_reduce(Reduction mode, Tensor x, Tensor offsets,
                        const GroupedReduceOptions& options = {});
  /// Chooses the k highest of each token's logits (T, E).
  Routing route_top_k(Tensor logits, std::int64_t k);
  /// `experts` is int32 or int64 (T, k), and `scores` has those dims too.
  SortedChoices sort_by_expert(Tensor experts, std::int64_t expert_count,
                               std::optional<Tensor> scores = {});
  /// Sums rows of X (R, N) into (T, N). `rows` is int32 or int64 (T, k).
  Tensor combine_rows(Tensor x, Tensor rows, const CombineOptions& options = {});

  /// The k highest of each row of `scores` (R, N), or of its first `lengths` (R).
  TopK top_k(Tensor scores, std::int64_t k, std::optional<Tensor> lengths = {});
  /// (B, Sq, G, n), float32 or float64: a score for each key, pool of keys or given index.
  Tensor key_scores(const KeyScoreInputs& inputs, const KeyScoreOptions& options = {});
  /// (B, Sq, G, k): the `top_k` of the visible `key_scores`, few of which are in memory at a time.
  TopK top_keys(const KeyScoreInputs& inputs, std::int64_t k, const KeyScoreOptions& options = {},
                const ReservedScores& reserved = {});
  /// For scores with weights and no descales. `gradient` is not read where a key is hidden.
  KeyScoreGradients key_scores_backward(const KeyScoreInputs& inputs, Tensor gradient,
                                        const KeyScoreOptions& options = {},
                                        bool deterministic = false);
  /// Attention in which each query lists its own blocks of keys.
  SelectedAttentionResult selected_attention(const SelectedAttentionInputs& inputs,
                                             const SelectedAttentionOptions& options = {});
  /// `inputs`, `result` and `options` must be those of the forward pass.
  SelectedAttentionGradients selected_attention_backward(
      const SelectedAttentionInputs& inputs, const SelectedAttentionResult& result,
      Tensor output_gradient, const SelectedAttentionOptions& options = {},
      bool deterministic = false);

  /// Values of few bits, and a scale for each block of them.
  QuantizeResult quantize(Tensor x, const QuantizeOptions& options = {});
  /// Each value times its block's scale. The scales' leading dims broadcast.
  Tensor dequantize(Tensor values, Tensor scales, const DequantizeOptions& options = {});

  /// Pointwise work and reductions on the result fuse as they do with `matmul`.
  Tensor conv(Tensor x, Tensor weight, const ConvOptions& options = {});
  /// The gradient at an X of `dims`, which is also the transposed convolution. It fuses likewise.
  Tensor conv_data_gradient(Tensor output_gradient, Tensor weight, std::vector<std::int64_t> dims,
                            const ConvOptions& options = {});
  /// The gradient at a weight of `dims`. It is deterministic.
  Tensor conv_weight_gradient(Tensor output_gradient, Tensor x, std::vector<std::int64_t> dims,
                              const ConvOptions& options = {});
  Tensor pool(Tensor x, const PoolOptions& options);
  /// int32: which tap of each window, in row-major order, has the first maximum; -1 for padding.
  Tensor pool_indices(Tensor x, const PoolOptions& options);
  Tensor pool_backward(Tensor x, Tensor output_gradient, const PoolOptions& options);

  /// y[d, t] = bias[d] + the sum of weight[d, j] * x[d, t - (W - 1) + j], for a weight of (D, W).
  CausalConvResult causal_conv1d(Tensor x, Tensor weight, const CausalConvOptions& options = {});
  /// `options` must be those of the forward pass.
  CausalConvGradients causal_conv1d_backward(const CausalConvBackwardInputs& inputs,
                                             const CausalConvOptions& options = {});
  /// One token for each row of `x` (N, D). `state` (slots, D, L) is an input of the graph, written
  /// in place: the row's slot drops its oldest column and gains the token.
  Tensor causal_conv1d_update(Tensor x, Tensor state, Tensor weight,
                              const CausalConvUpdateOptions& options = {});
  Tensor b2b_causal_conv1d(const B2bConvTensors& inputs);
  B2bConvTensors b2b_causal_conv1d_backward(const B2bConvTensors& inputs, Tensor output_gradient);
  /// For long filters: y[d, t] = the sum of weight[d, j] * x[d, t - j]. Note the order of the taps.
  Tensor fft_causal_conv1d(Tensor x, Tensor weight);
  CausalConvGradients fft_causal_conv1d_backward(Tensor x, Tensor weight, Tensor output_gradient);

  /// Gives each of P GPUs the float32 `x` (N) of all, as (P, N). Each GPU holds one of the float32
  /// `mailboxes` (P, 2 * N), which are mapped on all, and must be zero before any GPU starts.
  Tensor all_gather(Tensor x, std::vector<Tensor> mailboxes);

  /// A tensor of rank 0 that is compiled into the kernels that use it.
  Tensor constant(double value, DataType type = DataType::kFloat32);
  /// An input of rank 0 that is bound to host memory, and read before `execute` returns.
  Tensor host_scalar(DataType type, std::string name = {});
  /// Arguments broadcast as in NumPy.
  Tensor pointwise(Pointwise operation, const std::vector<Tensor>& arguments,
                   const PointwiseOptions& options = {});
  /// Each element's position along `axis`, with the dims of `like`. Here and below, a negative
  /// `axis` counts from the last.
  Tensor index(Tensor like, int axis, DataType type = DataType::kInt32);
  /// The reduced axes remain, with size 1. Without a type the result is float64, float32 or int64.
  Tensor reduce(Reduction mode, Tensor tensor, std::vector<int> axes,
                std::optional<DataType> type = {});
  /// The same elements in row-major order, whatever the strides.
  Tensor reshape(Tensor tensor, std::vector<std::int64_t> dims);
  /// One slice for each leading axis; the other axes stay whole.
  Tensor slice(Tensor tensor, std::vector<Slice> slices);
  /// Axis i of the result is axis `permutation[i]` of the tensor.
  Tensor transpose(Tensor tensor, std::vector<int> permutation);
  Tensor concatenate(std::vector<Tensor> tensors, int axis);

  /// Has a result written to a buffer of the caller's.
  void output(Tensor result, OutputLayout layout = {});

  /// Checks every operation and infers its results. Needs no GPU.
  void validate();
  /// A tensor's description, complete once the graph is validated.
  [[nodiscard]] const TensorSpec& spec(Tensor tensor) const;

  /// Validates, and throws Unsupported where `build` would. Compiles nothing, so a wrong knob goes
  /// unnoticed.
  void check_support(const PlanOptions& options = {});
  /// The ways to build the graph that are worth timing, the best guess first. Compiles nothing.
  /// Throws Unsupported if there is none.
  [[nodiscard]] std::vector<PlanOptions> candidates(Device device = {});
  /// Validates, fuses, chooses an engine for each step, and compiles or loads its kernels.
  [[nodiscard]] Plan build(const PlanOptions& options = {});

  struct State;

 private:
  [[nodiscard]] State& state() const;

  std::unique_ptr<State> state_;
};

}  // namespace treadle
