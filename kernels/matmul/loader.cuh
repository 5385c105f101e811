// One operand's way into the stages, by TMA.
#pragma once

#include "matmul/tiles.cuh"
#include "tile/row_window.cuh"

namespace treadle::matmul {

template <Side kSide, Format kFormat, bool kReadsOnce>
class SideLoader {
 public:
  static constexpr int kBytes = kSide.is_gathered ? 0 : kSide.bytes();

  /// The tile's part begins at line `first` of the `lines`.
  template <class Tile>
  __forceinline__ SideLoader(const Source& source, const Tile& at, i32 first, i32 lines)
      : map_(source.map),
        matrix_(source.matrix),
        start_(at.start_in(matrix_.batch_strides)),
        first_(first),
        lines_(lines) {}

  /// The matrix starts `shift` elements further on.
  __forceinline__ void load(u32 to, i32 depth, i32 depth_end, u32 full, i64 shift = 0) const {
    if constexpr (kSide.is_gathered) return;
    const int own = kSide.is_shared ? tile::block_index() % 2 * kSide.box_rows() : 0;
    const tile::RowWindow window = {matrix_.row_stride, kSide.box_rows()};
#pragma unroll
    for (int slab = 0; slab < kSide.slabs; ++slab) {
      const i64 start = start_ + shift + matrix_.view_offsets[kSide.is_paired ? slab : 0];
      const i32 line = first_ + (kSide.is_paired ? 0 : slab * kSide.lines);
      const tile::RowBox box = kSide.along_depth
                                   ? tile::row_box(window, start, line + own, lines_)
                                   : tile::row_box(window, start, depth + own, depth_end);
      const u32 address = to + slab * kSide.slab_bytes() + own * tile::kPanelRowBytes;
#pragma unroll
      for (int panel = 0; panel < (kSide.along_depth ? 1 : tile::panel_count(kSide.lines));
           ++panel) {
        const i32 column = kSide.along_depth ? depth >> (kFormat == Format::kTf32 ? 1 : 0)
                                             : line + panel * tile::kPanelColumns;
        send(address + panel * kDepth * tile::kPanelRowBytes,
             {column, 0, box.row, box.fine, box.coarse}, full);
      }
    }
  }

 private:
  __forceinline__ void send(u32 address, const int (&at)[5], u32 full) const {
    if constexpr (kSide.is_shared) {
      tile::tma_multicast(address, map_, at, full, 0b11);
    } else if constexpr (kReadsOnce) {
      tile::tma_load_once(address, map_, at, full);
    } else {
      tile::tma_load(address, map_, at, full);
    }
  }

  const tile::TensorMap& map_;
  const Matrix& matrix_;
  i64 start_;
  i32 first_, lines_;
};

}  // namespace treadle::matmul
