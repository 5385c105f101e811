#include "engines/row_window_map.h"

#include <algorithm>

#include "tile/tile_layout.h"

namespace treadle::engines {
namespace {

constexpr std::uint64_t kElementBytes = 2;

// A lower bound, since only small footprints get special care.
std::uint64_t footprint(const graph::SequenceOperand& tensor) {
  if (tensor.ragged) {
    return tensor.ragged->total_rows.value_or(0) * tensor.strides[2] * kElementBytes;
  }
  std::int64_t elements = 1;
  for (int dim = 0; dim < 4; ++dim) elements += (tensor.dims[dim] - 1) * tensor.strides[dim];
  return std::max<std::int64_t>(elements, 0) * kElementBytes;
}

}  // namespace

RowWindowMap::RowWindowMap(const graph::SequenceOperand& tensor, tile::RowWindow window,
                           int packed_heads) {
  // The strides of an empty tensor are unchecked, and never followed.
  const auto bytes = [](std::int64_t stride) { return stride / 8 * 8 * kElementBytes; };
  const auto heads = static_cast<std::uint32_t>(packed_heads);
  const auto rows = static_cast<std::uint32_t>(window.box_rows);
  constexpr std::uint64_t kFineSteps = std::uint64_t{1} << tile::kFineStepBits;
  spec_ = {
      .type = tensor.type,
      .rank = 5,
      .extents = {static_cast<std::uint64_t>(tensor.dims[3]), heads, rows, kFineSteps, 1 << 16},
      .strides = {bytes(tensor.strides[1]), bytes(window.row_stride), tile::kFineStepBytes,
                  kFineSteps * tile::kFineStepBytes},
      .box = {tile::kPanelColumns, heads, rows, 1, 1},
      .swizzle_bytes = tile::kPanelRowBytes,
      .footprint = footprint(tensor)};
  box_bytes_ = rows * bytes(window.row_stride);
}

void RowWindowMap::encode(const void* data, tile::TensorMap& map) const {
  // An empty tensor has no address. Every row of it is out of bounds, so any base serves.
  const std::uintptr_t base =
      data == nullptr ? tile::kPanelRowBytes : reinterpret_cast<std::uintptr_t>(data) - box_bytes_;
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the base lies outside every object.
  runtime::encode_tensor_map(spec_, reinterpret_cast<const void*>(base), map);
}

}  // namespace treadle::engines
