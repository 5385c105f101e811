// One operation serves every normalisation. They differ in `axes`, and in how `scale` broadcasts:
//
//   norm                 x              axes       scale and bias
//   layer, RMS           (B, S, E)      {2}        (E)
//   adaptive layer       (B, S, E)      {2}        (B, 1, E)
//   instance             (N, C, H, W)   {2, 3}     (C, 1, 1)
//   batch                (N, C, H, W)   {0, 2, 3}  (C, 1, 1)
#pragma once

#include <cstdint>
#include <optional>
#include <variant>
#include <vector>

#include "treadle/tensor.h"

namespace treadle {

/// A number, or a tensor of one element: a constant, a host scalar or one on the device.
using Scalar = std::variant<double, Tensor>;

/// Each has the dims of x, with 1 for the normalised axes. As results they are float32, or float64
/// if x is.
struct NormStatistics {
  /// Absent for RMSNorm.
  std::optional<Tensor> mean;
  /// 1 / sqrt(variance + epsilon).
  Tensor inv_std;
};

/// Each has the dims of the statistics, and becomes `(1 - momentum) * old + momentum * new`. The
/// new variance is the unbiased one.
struct RunningStatistics {
  Tensor mean, variance;
  Scalar momentum = 0.1;
};

struct NormOptions {
  /// The axes that the statistics are taken over. A negative one counts from the last.
  std::vector<int> axes = {-1};
  /// False gives RMSNorm, whose variance is the mean of the squares.
  bool subtract_mean = true;
  /// Of any float type. They broadcast to x as in NumPy.
  std::optional<Tensor> scale = {};
  std::optional<Tensor> bias = {};
  Scalar epsilon = 1e-5;
  /// Of the output. Unset, it is that of x.
  std::optional<DataType> type = {};
  std::optional<RunningStatistics> running = {};
  /// Used in place of those of x, as by batch norm in inference. `epsilon` then has no part.
  std::optional<NormStatistics> statistics = {};
};

/// Each is computed only if it is marked as an output or read by another operation.
struct NormResult {
  /// `(x - mean) * inv_std * scale + bias`, by default with its dims in the order of x's.
  Tensor output;
  /// Absent if they were given.
  std::optional<NormStatistics> statistics;
  /// Present with `NormOptions::running`, in the types of the old values.
  std::optional<Tensor> running_mean, running_variance;
};

struct NormBackwardInputs {
  Tensor grad_output, x;
  /// As the forward pass computed them from x.
  NormStatistics statistics;
  std::optional<Tensor> scale = {};
};

struct NormBackwardOptions {
  std::vector<int> axes = {-1};
  /// Unset, they are those of the scale.
  std::optional<std::vector<std::int64_t>> bias_dims = {};
  /// Of the gradients. Unset, the first is that of x, and the others that of the scale or else x.
  std::optional<DataType> x_type = {};
  std::optional<DataType> scale_type = {};
  std::optional<DataType> bias_type = {};
};

/// Each is computed only if it is marked as an output or read by another operation. On one device,
/// every run gives the same bits.
struct NormGradients {
  Tensor x;
  /// Present if there is a scale.
  std::optional<Tensor> scale;
  /// Present if there is a scale or `bias_dims`.
  std::optional<Tensor> bias;
};

}  // namespace treadle
