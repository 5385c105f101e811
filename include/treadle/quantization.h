#pragma once

#include <cstdint>
#include <limits>
#include <optional>

#include "treadle/tensor.h"

namespace treadle {

inline constexpr std::int64_t kWholeAxis = std::numeric_limits<std::int64_t>::max();

/// The elements of a matrix (..., M, K) that share a scale. Blocks at its edges may be partial, so
/// the scales are (..., ceil(M / rows), ceil(K / columns)).
struct ScaleBlock {
  std::int64_t rows = kWholeAxis;
  std::int64_t columns = kWholeAxis;
};

enum class ScaleLayout {
  kStrided,
  /// Tiles of 128 by 4, as Blackwell's tensor cores read them. Of the last two dims, which have no
  /// gaps, that of stride 1 is padded to a multiple of 4 and the other to a multiple of 128.
  kSwizzled,
};

struct DequantizeOptions {
  ScaleBlock block = {};
  ScaleLayout scale_layout = ScaleLayout::kStrided;
  /// float32. It multiplies every scale, and has one element, or one for each matrix.
  std::optional<Tensor> global_scale = {};
  /// float32, float16 or bfloat16. A matmul that alone reads the result may round otherwise.
  DataType type = DataType::kFloat32;
};

/// How a block's scale follows from its largest magnitude, amax, and the values' largest, top.
enum class ScaleRule {
  /// amax / top, rounded to the type of the scales.
  kNearest,
  /// amax / top, rounded up to a power of two, so that no value is clipped.
  kPowerOfTwo,
  /// 2^(floor(log2(amax)) - floor(log2(top))), as in the OCP's microscaling formats.
  kOcp,
};

struct QuantizeOptions {
  /// Of the values: float8_e4m3fn, float8_e5m2 or float4_e2m1fn.
  DataType type = DataType::kFloat8E4M3;
  /// float32, float8_e8m0fnu or float8_e4m3fn.
  DataType scale_type = DataType::kFloat32;
  ScaleBlock block = {};
  ScaleLayout scale_layout = ScaleLayout::kStrided;
  /// Unset, it is kPowerOfTwo for float8_e8m0fnu and otherwise kNearest.
  std::optional<ScaleRule> rule = {};
  /// A smaller amax counts as this.
  float amax_floor = 0;
  /// With float8_e4m3fn scales only: as in DequantizeOptions.
  std::optional<Tensor> global_scale = {};
  /// In its place: one that gives the whole tensor's amax the largest scale.
  bool computes_global_scale = false;
  /// First rotates each run of 16 along the blocks' longer side, or along rows if they are square,
  /// by the Hadamard matrix. Element i of a run is negated beforehand if bit i is set.
  std::optional<std::uint16_t> hadamard_signs = {};
};

struct QuantizeResult {
  Tensor values, scales;
  /// Of rank 0, if it is computed.
  std::optional<Tensor> global_scale = {};
};

}  // namespace treadle
