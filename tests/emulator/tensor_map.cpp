#include "tensor_map.h"

#include <cstring>

#include "fault.h"
#include "global_memory.h"
#include "numbers.h"
#include "shared_memory.h"

namespace treadle::emulator {
namespace {

constexpr u64 kMapAlignment = 64;

template <class... Parts>
void require(bool holds, const Parts&... parts) {
  if (!holds) fail("the driver would refuse this tensor map: ", parts...);
}

template <class... Parts>
void require_modelled(bool holds, const Parts&... parts) {
  if (!holds) fail("the emulator does not model tensor maps with ", parts...);
}

Format format_of(int type) {
  constexpr int kFloat16 = 6;
  constexpr int kFloat32 = 7;
  constexpr int kBFloat16 = 9;
  constexpr int kTf32 = 11;
  if (type == kTf32) return Format::kTf32;
  if (type == kFloat16) return Format::kFloat16;
  if (type == kBFloat16) return Format::kBFloat16;
  require_modelled(type == kFloat32, "data type ", type);
  return Format::kFloat32;
}

u64 checked_base(const void* base) {
  require(address_of(base) % kChunkBytes == 0, "the base ", base, " is not a multiple of 16");
  require(address_of(base) < 1ULL << 57, "the base ", base, " is not below 2^57");
  return address_of(base);
}

void encode_dimension(const TensorMapRequest& request, u32 i, TensorMap& map) {
  const u64 extent = request.extents[i];
  const u64 stride = i == 0 ? bytes_of(map.format) : request.strides[i - 1];
  const u32 side = request.box[i];
  require(extent >= 1 && extent <= 1ULL << 32, "extent ", i, " is ", extent, ", not 1 to 2^32");
  require(i == 0 || (stride % kChunkBytes == 0 && stride < 1ULL << 40), "stride ", i, " is ",
          stride, " bytes, not a multiple of 16 below 2^40");
  require(side >= 1 && side <= 256, "side ", i, " of the box is ", side, ", not 1 to 256");
  require_modelled(request.element_strides[i] == 1, "an element stride other than 1");
  map.extents[i] = extent;
  map.strides[i] = stride;
  map.box[i] = static_cast<u16>(side);
}

}  // namespace

void encode_tensor_map(const TensorMapRequest& request, void* map) {
  require(address_of(map) % kMapAlignment == 0, "it is stored at ", map, ", not a multiple of 64");
  require(request.rank >= 1 && request.rank <= kMaxRank, "the rank is ", request.rank);
  require(request.swizzle >= 0 && request.swizzle <= 3, "the swizzle mode is ", request.swizzle);
  require(request.l2_promotion >= 0 && request.l2_promotion <= 3, "the L2 promotion is ",
          request.l2_promotion);
  require_modelled(request.interleave == 0, "interleaving");
  require_modelled(request.fill == 0, "NaN fill");

  TensorMap result;
  result.base = checked_base(request.base);
  result.rank = static_cast<u8>(request.rank);
  result.format = format_of(request.type);
  result.swizzle = request.swizzle == 0 ? 0 : kChunkBytes << request.swizzle;
  u64 box_bytes = bytes_of(result.format);
  for (u32 i = 0; i < request.rank; ++i) {
    encode_dimension(request, i, result);
    box_bytes *= result.box[i];
  }

  const u32 row_bytes = result.box[0] * bytes_of(result.format);
  require(row_bytes % kChunkBytes == 0, "a row of the box has ", row_bytes,
          " bytes, not a multiple of 16");
  require(box_bytes <= 228 * 1024ULL, "the box of ", box_bytes, " bytes exceeds shared memory");
  if (result.swizzle != 0) {
    require(row_bytes <= result.swizzle, "a row of the box has ", row_bytes,
            " bytes, more than the swizzle's ", int{result.swizzle});
    require_modelled(row_bytes == result.swizzle, "box rows narrower than the swizzle");
  }
  std::memcpy(map, &result, sizeof result);
}

void encode_im2col_map(TensorMapRequest request, const PixelBox& box, void* map) {
  require(request.rank >= 3 && request.rank <= kMaxRank, "the rank is ", request.rank);
  require(box.pixels >= 1 && box.pixels <= 1024, "a box has ", box.pixels, " pixels");
  const u32* const steps = request.element_strides;
  require_modelled(steps[0] == 1 && steps[request.rank - 1] == 1, "steps in channels or images");
  const std::array<u32, kMaxRank> row = {box.channels, 1, 1, 1, 1};
  const std::array<u32, kMaxRank> ones = {1, 1, 1, 1, 1};
  request.box = row.data();
  request.element_strides = ones.data();
  encode_tensor_map(request, map);

  TensorMap result = decode_tensor_map(map);
  result.mark = TensorMap::kIm2colMark;
  result.box.back() = static_cast<u16>(box.pixels);
  const int limit = 1 << (im2col_bits(request.rank) - 1);
  for (u32 i = 0; i + 2 < request.rank; ++i) {
    const int lower = box.lower_corner[i];
    const int upper = box.upper_corner[i];
    require(std::min(lower, upper) >= -limit && std::max(lower, upper) < limit &&
                static_cast<long long>(result.extents[i + 1]) + upper > lower,
            "spatial dim ", i, " has the corners ", lower, " and ", upper);
    require(steps[i + 1] >= 1 && steps[i + 1] <= 8, "a step is ", steps[i + 1], ", not 1 to 8");
    result.lower_corner[i] = static_cast<std::int16_t>(lower);
    result.upper_corner[i] = static_cast<std::int16_t>(upper);
    result.box[i + 1] = static_cast<u16>(steps[i + 1]);
  }
  std::memcpy(map, &result, sizeof result);
}

void replace_tensor_map_address(void* map, const void* base) {
  TensorMap result = decode_tensor_map(map);
  result.base = checked_base(base);
  std::memcpy(map, &result, sizeof result);
}

TensorMap decode_tensor_map(const void* map) {
  if (address_of(map) % kMapAlignment != 0) fail("the tensor map at ", map, " is misaligned");
  TensorMap result;
  std::memcpy(&result, map, sizeof result);
  if (result.mark != TensorMap::kMark && result.mark != TensorMap::kIm2colMark)
    fail("the tensor map was never encoded");
  return result;
}

}  // namespace treadle::emulator
