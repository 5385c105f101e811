#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace treadle {

enum class DataType {
  kFloat64,
  kFloat32,
  kFloat16,
  kBFloat16,
  kInt32,
  kInt64,
  kBool,
  /// PyTorch's float8_e4m3fn, which has no infinity, and float8_e5m2.
  kFloat8E4M3,
  kFloat8E5M2,
  kInt8,
  kUInt8,
  /// Only quantisation and views take the last three. Dims and strides of 4-bit types count
  /// elements. They lie two to a byte along the axis of stride 1, the even one in the low half, so
  /// that axis's dim and all other strides are even.
  kFloat4E2M1,
  kInt4,
  /// PyTorch's float8_e8m0fnu: 2^(byte - 127), or NaN for 255.
  kFloat8E8M0,
};

/// Bytes in one element, rounded up.
int size_of(DataType type);
int bits_in(DataType type);
/// "float32", "bfloat16" and so on.
const char* name_of(DataType type);

/// A tensor of the Graph that returned it, and of that graph's plans.
struct Tensor {
  int id = -1;
  /// Which graph made it, so that another can refuse it.
  std::uint32_t graph = 0;
};

/// Packed storage: batch entry b starts at element `offsets[b] * multiplier`, not `b * strides[0]`.
///
/// The offsets are on the device, so two preconditions are not checked:
/// - Those of anything written must not decrease, and each sequence must end by the next offset.
///   That is Q's always, and K's and V's when gradients are taken, so shared or interleaved keys
///   are for the forward pass only.
/// - On a GPU, each start of Q, K, V, the output and their gradients must be a multiple of 8
///   elements. Any other is rounded down.
struct Ragged {
  /// int32 or int64, batch + 1 entries, read on the device.
  Tensor offsets;
  /// The row stride if offsets count tokens; 1 if they count elements.
  std::int64_t multiplier = 1;
  /// Rows in the whole buffer. Sequences are clamped to it; without it the offsets are trusted,
  /// and ragged gradients get a workspace for batch x extent rows.
  std::optional<std::int64_t> total_rows = {};
};

struct TensorSpec {
  DataType type = DataType::kFloat32;
  std::vector<std::int64_t> dims = {};
  /// In elements, never negative. Empty means row-major; a ragged tensor must give them.
  std::vector<std::int64_t> strides = {};
  std::optional<Ragged> ragged = {};
  /// Appears in error messages only.
  std::string name = {};
};

/// How a result is stored. What is left unset is inferred.
struct OutputLayout {
  std::vector<std::int64_t> strides = {};
  std::optional<Ragged> ragged = {};
  std::string name = {};
};

}  // namespace treadle
