#include "runtime/tensor_map.h"

#include "runtime/driver.h"
#include "runtime/pixel_map.h"
#include "support/text.h"

namespace treadle::runtime {
namespace {

// Drivers up to CUDA 13.1 set a bit in the descriptor that is not safe for small tensors.
constexpr int kLastDriverWithFlaw = 13010;
constexpr std::uint64_t kSmallTensorBytes = std::uint64_t{128} << 10;
constexpr std::uint64_t kFlawedBit = std::uint64_t{1} << 21;

// Encoding reads no memory, so any aligned address can stand in for the real one.
constexpr std::uintptr_t kStandInAddress = std::uintptr_t{1} << 32;

void repair(const Driver& api, std::uint64_t footprint, tile::TensorMap& map) {
  if (api.version <= kLastDriverWithFlaw && footprint < kSmallTensorBytes) {
    map.words[1] &= ~kFlawedBit;
  }
}

cu::MapType map_type(DataType type) {
  switch (type) {
    case DataType::kFloat64:
      return cu::MapType::kFloat64;
    case DataType::kFloat32:
      return cu::MapType::kFloat32;
    case DataType::kFloat16:
      return cu::MapType::kFloat16;
    case DataType::kBFloat16:
      return cu::MapType::kBFloat16;
    case DataType::kInt32:
      return cu::MapType::kInt32;
    case DataType::kInt64:
      return cu::MapType::kInt64;
    default:
      return cu::MapType::kUInt8;
  }
}

cu::MapSwizzle map_swizzle(int bytes) {
  switch (bytes) {
    case 0:
      return cu::MapSwizzle::kNone;
    case 32:
      return cu::MapSwizzle::k32Bytes;
    case 64:
      return cu::MapSwizzle::k64Bytes;
    case 128:
      return cu::MapSwizzle::k128Bytes;
    default:
      throw Error(support::concat("a tensor map's swizzle is ", bytes, ", not 0, 32, 64 or 128"));
  }
}

[[noreturn]] void throw_refused(const TensorMapSpec& spec, const void* base, cu::Result result) {
  const auto first = [](const auto& values, int count) {
    const int kept = tile::clamp(count, 0, static_cast<int>(values.size()));
    return std::vector<std::int64_t>(values.begin(), values.begin() + kept);
  };
  throw Error(support::concat("the driver refused a tensor map of ", name_of(spec.type), " at ",
                              base, " with extents ", first(spec.extents, spec.rank),
                              ", byte strides ", first(spec.strides, spec.rank - 1), ", box ",
                              first(spec.box, spec.rank), " and swizzle ", spec.swizzle_bytes, ": ",
                              describe(result)));
}

}  // namespace

void encode_tensor_map(const TensorMapSpec& spec, const void* base, tile::TensorMap& map) {
  static constexpr std::array<std::uint32_t, 5> kEveryElement = {1, 1, 1, 1, 1};
  const Driver& api = driver();
  const cu::Result result = api.encode_tiled_map(
      &map, spec.rounds_to_tf32 ? cu::MapType::kTf32 : map_type(spec.type), spec.rank, base,
      spec.extents.data(), spec.strides.data(), spec.box.data(), kEveryElement.data(),
      cu::MapInterleave::kNone, map_swizzle(spec.swizzle_bytes), cu::MapL2Promotion::k128Bytes,
      cu::MapFill::kZero);
  if (result != cu::kSuccess) throw_refused(spec, base, result);
  repair(api, spec.footprint, map);
}

void encode_pixel_map(const PixelMapSpec& spec, const void* base, tile::TensorMap& map) {
  const Driver& api = driver();
  const TensorMapSpec& image = spec.image;
  const cu::Result result = api.encode_im2col_map(
      &map, image.rounds_to_tf32 ? cu::MapType::kTf32 : map_type(image.type), image.rank, base,
      image.extents.data(), image.strides.data(), spec.lower_corner.data(),
      spec.upper_corner.data(), image.box[0], spec.pixels, spec.steps.data(),
      cu::MapInterleave::kNone, map_swizzle(image.swizzle_bytes), cu::MapL2Promotion::k128Bytes,
      cu::MapFill::kZero);
  if (result != cu::kSuccess) throw_refused(image, base, result);
  repair(api, image.footprint, map);
}

PreparedTensorMap::PreparedTensorMap(const TensorMapSpec& spec) : footprint_(spec.footprint) {
  encode_tensor_map(spec, reinterpret_cast<const void*>(kStandInAddress), encoded_);
}

void PreparedTensorMap::place_at(const void* base, tile::TensorMap& map) const {
  const Driver& api = driver();
  map = encoded_;
  check(api.replace_map_address(&map, base), "giving a tensor map its address");
  // Nothing promises that the driver left the bit alone.
  repair(api, footprint_, map);
}

}  // namespace treadle::runtime
