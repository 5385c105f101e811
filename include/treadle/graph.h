#pragma once

#include <memory>
#include <vector>

#include "treadle/append.h"
#include "treadle/attention.h"
#include "treadle/plan.h"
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
  /// `options` must be those of the forward pass.
  AttentionGradients attention_backward(const AttentionBackwardInputs& inputs,
                                        const AttentionOptions& options = {});
  /// Writes new rows of K and V into their caches.
  AppendResult append_kv(const AppendInputs& inputs, const AppendOptions& options = {});
  /// Attention over the keys of 2 to 16 parts together, in the type of the first. A part's row is
  /// empty, and its output ignored, where its LSE is infinite.
  AttentionResult merge_attention(const std::vector<AttentionResult>& parts);
  /// Has a result written to a buffer of the caller's.
  void output(Tensor result, OutputLayout layout = {});

  /// Checks every operation and infers its results. Needs no GPU.
  void validate();
  /// A tensor's description, complete once the graph is validated.
  [[nodiscard]] const TensorSpec& spec(Tensor tensor) const;

  /// Validates, chooses an engine for each operation, and compiles or loads its kernels.
  [[nodiscard]] Plan build(const PlanOptions& options = {});

  struct State;

 private:
  [[nodiscard]] State& state() const;

  std::unique_ptr<State> state_;
};

}  // namespace treadle
