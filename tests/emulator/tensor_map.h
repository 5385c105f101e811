#pragma once

#include <array>
#include <cstdint>

#include "device/instructions.h"

namespace treadle::emulator {

inline constexpr u32 kMaxRank = 5;

/// What the emulator keeps in a tensor map's 128 bytes. Dimensions run innermost first.
struct TensorMap {
  static constexpr u32 kMark = 0x70616d54;
  static constexpr u32 kIm2colMark = kMark + 1;

  u64 base = 0;
  /// Host code edits a bit of this word to work around a fault of some drivers.
  u64 unused = 0;
  std::array<u64, kMaxRank> extents = {};
  /// In bytes.
  std::array<u64, kMaxRank> strides = {};
  std::array<u16, kMaxRank> box = {};
  u8 rank = 0;
  u8 swizzle = 0;
  Format format = Format::kFloat32;
  u32 mark = kMark;
  /// Of an im2col map, whose box is channels, the step of each spatial dim, and pixels.
  std::array<std::int16_t, 3> lower_corner = {}, upper_corner = {};
};
static_assert(sizeof(TensorMap) <= 128);

/// The arguments of cuTensorMapEncodeTiled.
struct TensorMapRequest {
  int type;
  u32 rank;
  const void* base;
  const u64* extents;
  const u64* strides;
  const u32* box;
  const u32* element_strides;
  int interleave;
  int swizzle;
  int l2_promotion;
  int fill;
};

/// Reports what the driver would refuse, and what the emulator does not model.
void encode_tensor_map(const TensorMapRequest& request, void* map);

/// What cuTensorMapEncodeIm2col has in place of a box.
struct PixelBox {
  const int *lower_corner, *upper_corner;
  u32 channels, pixels;
};

void encode_im2col_map(TensorMapRequest request, const PixelBox& box, void* map);

/// Bits of a corner or an offset of an im2col map.
constexpr u32 im2col_bits(u32 rank) { return 16 / (rank - 2); }

void replace_tensor_map_address(void* map, const void* base);

TensorMap decode_tensor_map(const void* map);

}  // namespace treadle::emulator
