#pragma once

#include <array>
#include <cstdint>

#include "tile/tensor_map.h"
#include "treadle/tensor.h"

namespace treadle::runtime {

/// A tiled TMA view of global memory, innermost dimension first. Reads out of bounds give 0.
struct TensorMapSpec {
  DataType type = DataType::kBFloat16;
  int rank = 0;
  std::array<std::uint64_t, 5> extents = {};
  /// In bytes, of dimensions 1 and up.
  std::array<std::uint64_t, 4> strides = {};
  std::array<std::uint32_t, 5> box = {};
  /// 0, 32, 64 or 128.
  int swizzle_bytes = 0;
  /// Bytes of real memory behind the view, whose extents may overstate it.
  std::uint64_t footprint = 0;
  /// Loads round float32 to the nearest TF32.
  bool rounds_to_tf32 = false;
};

/// A context must be current.
void encode_tensor_map(const TensorMapSpec& spec, const void* base, tile::TensorMap& map);

/// A tensor map that is encoded once and given its address at each launch, which costs less.
class PreparedTensorMap {
 public:
  /// A context must be current, as it is while a plan is built or executed.
  explicit PreparedTensorMap(const TensorMapSpec& spec);

  void place_at(const void* base, tile::TensorMap& map) const;

 private:
  tile::TensorMap encoded_ = {};
  std::uint64_t footprint_;
};

}  // namespace treadle::runtime
