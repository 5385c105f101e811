// What describes a Graph's pointwise operations, reductions and slices.
#pragma once

#include <cstdint>
#include <optional>

#include "treadle/tensor.h"

namespace treadle {

/// Each is computed in the first of float64, float32, int64 and int32 that its arguments or its
/// result call for. The numbers never change: new operations go at the end.
enum class Pointwise {
  // Of x. With a result type, kIdentity is a cast.
  kIdentity,
  kAbs,
  kNeg,
  kCeil,
  kFloor,
  kExp,
  kLog,
  kSqrt,
  kRsqrt,
  kReciprocal,
  kSin,
  kCos,
  kTan,
  kErf,
  kLogicalNot,

  // Activations of x.
  kRelu,
  kTanh,
  kSigmoid,
  kElu,
  kGelu,
  kGeluTanh,
  kSoftplus,
  kSwish,

  // Of (the result's gradient, x), with the activation's options.
  kReluBackward,
  kTanhBackward,
  kSigmoidBackward,
  kEluBackward,
  kGeluBackward,
  kGeluTanhBackward,
  kSoftplusBackward,
  kSwishBackward,

  // Of (a, b). kAddSquare is a + b * b, and kMod has the sign of a.
  kAdd,
  kSub,
  kMul,
  kDiv,
  kAddSquare,
  kMax,
  kMin,
  kMod,
  kPow,
  kLogicalAnd,
  kLogicalOr,
  kEqual,
  kNotEqual,
  kGreater,
  kGreaterEqual,
  kLess,
  kLessEqual,

  /// Of (a, b, mask): a where the mask is not zero, and otherwise b.
  kSelect,

  /// Of integers (key, counter): one that looks random, and is uniform over the range of int32.
  kHash,
};

/// An operation refuses the options that are not its own.
struct PointwiseOptions {
  /// The result is rounded to this type even if it is never stored. Unset, it is the type of the
  /// computation, or bool for a comparison or a logical operation.
  std::optional<DataType> type = {};
  /// ReLU is `lower_clip + negative_slope * (x - lower_clip)` up to `lower_clip`, then x, and at
  /// most `upper_clip`. The defaults are 0, 0 and no limit.
  std::optional<double> negative_slope = {};
  std::optional<double> lower_clip = {};
  std::optional<double> upper_clip = {};
  /// ELU is `alpha * (exp(x) - 1)` below 0. The default is 1.
  std::optional<double> alpha = {};
  /// Swish is `x * sigmoid(beta * x)`, and softplus `log(1 + exp(beta * x)) / beta`. The default
  /// is 1.
  std::optional<double> beta = {};
};

/// The numbers never change.
enum class Reduction {
  kSum,
  kProduct,
  kMin,
  kMax,
  /// The largest magnitude.
  kAbsMax,
  kMean,
  /// The sum of magnitudes, and the root of the sum of squares.
  kNorm1,
  kNorm2,
  kProductOfNonzeros,
};

/// Python's `start:stop:step`: negative bounds count from the end, and bounds are clamped.
struct Slice {
  std::optional<std::int64_t> start = {};
  std::optional<std::int64_t> stop = {};
  std::int64_t step = 1;
};

}  // namespace treadle
