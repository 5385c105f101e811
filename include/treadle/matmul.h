#pragma once

#include <cstdint>
#include <optional>

#include "treadle/tensor.h"

namespace treadle {

/// Options of the product of A (..., M, K) and B (..., K, N), whose leading dims broadcast.
struct MatmulOptions {
  /// The result is rounded to this type even if it is never stored. Unset, it is the type of the
  /// sums: float64 if an operand is, int32 if both are integers, and otherwise float32.
  std::optional<DataType> type = {};
  /// Lets an engine round float32 operands to TF32, which has 10 bits of mantissa, for speed.
  bool allow_tf32 = false;
};

/// How a vector of int32 or int64 on the device divides R rows into G groups, which may be empty.
/// Each entry is clamped to lie between the one before and R.
enum class GroupOffsets {
  /// G + 1 entries: group g has the rows from entry g up to entry g + 1.
  kBounds,
  /// G entries, and the last group ends at R.
  kStarts,
};

/// Options of the product of A (R, K) and B (E, K, N), in which the rows of group g take B[g % E].
/// G is a multiple of E. A row of the result that no group gives is not written, and what is
/// computed from it is unspecified.
struct GroupedMatmulOptions {
  GroupOffsets offsets = GroupOffsets::kBounds;
  /// R indices: row r is `a[gather[r]]`, or zeros if A has no such row. A may then have any number.
  std::optional<Tensor> gather = {};
  /// R distinct indices: row r goes to row `scatter[r]` of the result, if that has one.
  std::optional<Tensor> scatter = {};
  /// Only with `scatter`. Unset, it is R.
  std::optional<std::int64_t> result_rows = {};
  /// The result is `product * scale + bias`. Each is (E, N), and either dim may be 1.
  std::optional<Tensor> scale = {}, bias = {};
  /// As in `MatmulOptions`.
  std::optional<DataType> type = {};
  bool allow_tf32 = false;
};

/// Options of the (G, M, N) products of each group's rows of A (R, M), transposed, and B (R, N).
/// That of an empty group is 0.
struct WeightGradientOptions {
  GroupOffsets offsets = GroupOffsets::kBounds;
  /// As `GroupedMatmulOptions::gather`.
  std::optional<Tensor> gather_a = {}, gather_b = {};
  /// As in `MatmulOptions`.
  std::optional<DataType> type = {};
  bool allow_tf32 = false;
};

}  // namespace treadle
