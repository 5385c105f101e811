// The steps of a mixture of experts around its grouped matmuls. T tokens each choose k of E
// experts, which makes R = T * k rows. None of these depends on the order in which threads run.
#pragma once

#include <optional>

#include "treadle/matmul.h"
#include "treadle/tensor.h"

namespace treadle {

/// Each is (T, k), with the best choice first. Ties go to the lower expert, and NaN is the highest.
struct Routing {
  /// int32.
  Tensor experts;
  /// The softmax of the chosen logits: float32, or float64 if they are.
  Tensor scores;
};

/// The choices in order of expert, and within an expert in their own order. One of an expert
/// outside 0 to E - 1 is dropped: it takes a row after the last group.
struct SortedChoices {
  /// int32 (E + 1): the bounds of each expert's rows.
  Tensor offsets;
  /// int32 (R): the token of each row, or -1 after the last group.
  Tensor tokens;
  /// int32 (T, k): the row of each choice, or -1 if it is dropped.
  Tensor rows;
  /// (R), if scores were given, in their type: the score of each row, or 0 after the last group.
  std::optional<Tensor> scores = {};
};

/// Options of y[t] = the sum over j of `scores[t, j] * x[rows[t, j]]`, which is taken in float32 or
/// more. A term whose row X does not have is left out.
struct CombineOptions {
  /// (T, k). Unset, each is 1.
  std::optional<Tensor> scores = {};
  /// Unset, it is that of X.
  std::optional<DataType> type = {};
};

/// Options of the (G, N) reductions of each group's rows of X (R, N).
struct GroupedReduceOptions {
  GroupOffsets offsets = GroupOffsets::kBounds;
  /// As `GroupedMatmulOptions::gather`.
  std::optional<Tensor> gather = {};
  /// (R). Each multiplies its row first.
  std::optional<Tensor> weights = {};
  /// Reduces the columns too, which makes the result (G, 1).
  bool over_columns = false;
  /// Unset, it is float32, or float64 if X is.
  std::optional<DataType> type = {};
};

}  // namespace treadle
