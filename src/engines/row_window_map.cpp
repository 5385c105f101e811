#include "engines/row_window_map.h"

#include <algorithm>
#include <cstdint>
#include <vector>

namespace treadle::engines {
namespace {

constexpr std::uint64_t kElementBytes = 2;

// A lower bound, since only small footprints get special care.
std::uint64_t footprint(const graph::SequenceOperand& tensor) {
  std::vector<std::int64_t> dims = tensor.dims;
  if (tensor.ragged) {
    dims[0] = 1;
    dims[2] = tensor.ragged->total_rows.value_or(0);
  }
  if (std::ranges::count(dims, 0) > 0) return 0;
  std::uint64_t elements = 1;
  for (int dim = 0; dim < 4; ++dim) elements += (dims[dim] - 1) * tensor.strides[dim];
  return elements * kElementBytes;
}

runtime::TensorMapSpec spec_of(const graph::SequenceOperand& tensor, tile::RowWindow window,
                               int packed_heads, int row_bytes) {
  // The strides of an empty tensor are unchecked, and never followed.
  const auto bytes = [](std::int64_t stride) { return stride / 8 * 8 * kElementBytes; };
  const auto heads = static_cast<std::uint32_t>(packed_heads);
  const auto rows = static_cast<std::uint32_t>(window.box_rows);
  const auto columns = static_cast<std::uint32_t>(row_bytes / kElementBytes);
  const std::uint32_t halves = tensor.type == DataType::kFloat32 ? 2 : 1;
  return {.type = tensor.type,
          .rank = 5,
          .extents = {static_cast<std::uint64_t>(tensor.dims[3]) / halves, heads, rows,
                      tile::kOffsetSteps, tile::kOffsetSteps},
          .strides = {bytes(tensor.strides[1]), bytes(window.row_stride), tile::kFineStepBytes,
                      tile::kOffsetSteps * tile::kFineStepBytes},
          .box = {columns / halves, heads, rows, 1, 1},
          .swizzle_bytes = row_bytes,
          .footprint = footprint(tensor),
          .rounds_to_tf32 = halves == 2};
}

}  // namespace

RowWindowMap::RowWindowMap(const graph::SequenceOperand& tensor, tile::RowWindow window,
                           int packed_heads, int row_bytes)
    : map_(spec_of(tensor, window, packed_heads, row_bytes)), box_rows_(window.box_rows) {}

}  // namespace treadle::engines
