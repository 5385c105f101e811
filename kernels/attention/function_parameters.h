// What the kernels know of a score function, besides its text.
#pragma once

#include "tile/scalars.h"

namespace treadle::attention {

/// The numbers of a function's inputs.
inline constexpr int kScoreInput = 0;
inline constexpr int kGradientInput = 1;
/// Batch entry, head, query and key, as int32.
inline constexpr int kFirstPosition = 2;
inline constexpr int kFirstTensor = kFirstPosition + 4;
inline constexpr int kMostTensors = 8;
/// Values from the host, which are the same for every score.
inline constexpr int kFirstUniform = kFirstTensor + kMostTensors;
inline constexpr int kMostUniforms = 64;

/// What the backward pass keeps of each score, to take its gradient through the function.
enum class Kept : int {
  /// The slope is the same everywhere.
  kNothing,
  kSlope,
  /// The gradient function is not linear in the gradient.
  kRawScore,
};

/// The part that is compiled in.
struct FunctionConfig {
  bool present;
  /// It gives the score itself, which may be as low as the lowest float. Otherwise what it gives
  /// still lacks the positive `ScoreParameters::scale`.
  bool is_complete;
  /// It reads positions or tensors.
  bool is_placed;
  /// A bit for each axis along which a tensor varies. Any tensor sets that of the batch.
  int tensor_axes;
  /// One of them varies along both the queries and the keys.
  bool reads_matrix;
  Kept kept;
  /// A gradient of 0 stays 0 without a test.
  bool has_finite_slope;
};

struct FunctionTensor {
  const void* data;
  /// Along the batch, heads, queries and keys.
  tile::i64 strides[4];
};

struct FunctionParameters {
  FunctionTensor tensors[kMostTensors];
  /// Each in its low bits.
  tile::u64 uniforms[kMostUniforms];
};

/// A kernel without a score function takes only the first part.
template <class Parameters>
struct WithFunction : Parameters {
  FunctionParameters function;
};

}  // namespace treadle::attention
