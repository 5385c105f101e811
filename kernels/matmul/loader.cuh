// One operand's way into the stages, by TMA.
//
// What a box has beyond the matrix costs several times as much as what it reads. Lines past the
// end reach only sums that are dropped, so any values serve there, and a tile at the edge uses a
// second map that stays in bounds:
//
//   along the depth   Its box has just the lines of the last one that is not full.
//   across it         Its rows are a panel longer, and so run on into the next rows.
#pragma once

#include "matmul/tiles.cuh"
#include "tile/row_window.cuh"

namespace treadle::matmul {

template <Config kConfig, bool kIsLeft>
class SideLoader {
  static constexpr Side kSide = kIsLeft ? kConfig.left() : kConfig.right();
  static constexpr int kBox = kSide.box_rows();

 public:
  template <class Tile>
  __forceinline__ SideLoader(const Parameters& p, const Tile& at)
      : source_(kIsLeft ? p.left : p.right),
        start_(at.start_in(source_.matrix.batch_strides)),
        first_(kIsLeft ? at.row : at.column),
        lines_(kIsLeft ? at.row_end : at.column_end) {}

  /// Of a stage, from all the blocks that share it.
  [[nodiscard]] __forceinline__ int bytes() const {
    if constexpr (kSide.is_gathered) return 0;
    if constexpr (!kSide.along_depth) return kSide.bytes();
    int rows = 0;
#pragma unroll
    for (int i = 0; i < kSide.slabs * kSide.sharers; ++i) {
      const i32 line = first_of(i / kSide.sharers) + i % kSide.sharers * kBox;
      rows += is_edge(line + kBox) ? source_.edge_rows : kBox;
    }
    return rows * tile::kPanelRowBytes;
  }

  /// The matrix starts `shift` elements further on.
  __forceinline__ void load(u32 to, i32 depth, i32 depth_end, u32 full, i64 shift = 0) const {
    if constexpr (kSide.is_gathered) return;
    const Matrix& matrix = source_.matrix;
    const int own = sharer() * kBox;
#pragma unroll
    for (int slab = 0; slab < kSide.slabs; ++slab) {
      const i64 start = start_ + shift + matrix.view_offsets[kSide.is_paired ? slab : 0];
      const u32 address = to + slab * kSide.slab_bytes() + own * kSide.row_bytes;
      if constexpr (kSide.along_depth) {
        const i32 line = first_of(slab) + own;
        const bool at_edge = is_edge(line + kBox);
        const i32 rows = at_edge ? source_.edge_rows : kBox;
        send(
            address, at_edge, depth >> (kConfig.left_format == Format::kTf32 ? 1 : 0),
            tile::row_box({matrix.row_stride, rows}, start, at_edge ? lines_ - rows : line, lines_),
            full);
      } else {
        const tile::RowBox box =
            tile::row_box({matrix.row_stride, kBox}, start, depth + own, depth_end);
        const bool may_run_on = depth + own + kBox <= source_.edge_rows;
#pragma unroll
        for (int panel = 0; panel < tile::panel_count(kSide.lines); ++panel) {
          const i32 line = first_of(slab) + panel * tile::kPanelColumns;
          const bool at_edge = is_edge(line + kSide.row_bytes / 2) && may_run_on;
          send(address + panel * kDepth * tile::kPanelRowBytes, at_edge,
               at_edge ? tile::lesser(line, (lines_ - 1) & ~7) : line, box, full);
        }
      }
    }
  }

 private:
  /// Which of the blocks that share the operand this is.
  static __forceinline__ int sharer() {
    return cluster_rank<kConfig>() / kSide.sharer_step % kSide.sharers;
  }

  [[nodiscard]] __forceinline__ i32 first_of(int slab) const {
    return first_ + (kSide.is_paired ? 0 : slab * kSide.lines);
  }

  [[nodiscard]] __forceinline__ bool is_edge(i32 end) const {
    return kConfig.is_plain() && end > lines_;
  }

  __forceinline__ void send(u32 address, bool at_edge, i32 column, const tile::RowBox& box,
                            u32 full) const {
    const tile::TensorMap& map = source_.maps[at_edge ? 1 : 0];
    const int at[5] = {column, 0, box.row, box.fine, box.coarse};
    if constexpr (kSide.sharers > 1) {
      constexpr int kBlocks = kSide.sharer_step == 1 ? (1 << kSide.sharers) - 1 : 0b101;
      const int first = cluster_rank<kConfig>() - sharer() * kSide.sharer_step;
      tile::tma_multicast(address, map, at, full, kBlocks << first);
    } else if (source_.reads_once) {
      tile::tma_load_once(address, map, at, full);
    } else {
      tile::tma_load(address, map, at, full);
    }
  }

  const Source& source_;
  i64 start_;
  i32 first_, lines_;
};

}  // namespace treadle::matmul
