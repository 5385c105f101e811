// What TMA cannot bring to a stage: gathered rows, and scales. Two warps copy them, half each.
#pragma once

#include "matmul/tiles.cuh"
#include "tile/ptx/copy.cuh"
#include "tile/tile.cuh"

namespace treadle::matmul {

template <Side kSide, bool kCutsChunks>
class SideCopier {
  using u64 = tile::u64;
  using Rows = tile::SharedTile<tile::Float16, 8, kDepth>;
  static constexpr int kLines = kSide.slabs * kSide.lines;
  /// A warp's rows in shared memory. Each lane holds the index of every 32nd.
  static constexpr int kRows = (kSide.along_depth ? kLines : kDepth) / 2;
  static constexpr int kHeld = tile::ceil_div(kRows, 32);
  /// Copies of four rows whose indices are fetched before the first is needed.
  static constexpr int kTogether = kRows % 16 == 0 ? 4 : 2;

 public:
  /// The tile's part begins at line `first` of the `lines`.
  template <class Tile>
  __forceinline__ SideCopier(const Source& source, const Tile& at, i32 first, i32 lines)
      : source_(source), first_(first), lines_(lines) {
    if constexpr (kSide.scale_run > 0) {
      scales_ = source.scales.data + at.start_in(source.scales.batch_strides);
    }
    if constexpr (kSide.is_gathered && kSide.along_depth) {
#pragma unroll
      for (int i = 0; i < kHeld; ++i)
        held_[i] = source.rows.checked(index_of(first + 32 * i, lines));
    } else if constexpr (kSide.is_gathered) {
      next_ = index_of(at.depth_begin, at.depth_end);
    }
  }

  __forceinline__ void copy_rows(u32 to, i32 depth, i32 depth_end) {
    if constexpr (!kSide.is_gathered) return;
    if constexpr (!kSide.along_depth) {
      held_[0] = source_.rows.checked(next_);
      next_ = index_of(depth + kDepth, depth_end);
    }
    const int lane = tile::lane_index();
    const i32 column = (kSide.along_depth ? depth : first_) + lane % 8 * 8;
    const i32 bytes_left = 2 * ((kSide.along_depth ? depth_end : lines_) - column);
    const u64 from = reinterpret_cast<u64>(source_.data) + 2 * i64{column};
    const u32 own = Rows{to + first_row() * tile::kPanelRowBytes}.chunk(lane / 8, lane % 8 * 8);
#pragma unroll
    for (int first = 0; first < kRows; first += 4 * kTogether) {
      i32 indices[kTogether];
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        indices[i] = tile::shuffle(held_[first / 32], first % 32 + 4 * i + lane / 8);
      }
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        const u32 address = (own ^ i % 2 * 64) + (first + 4 * i) * tile::kPanelRowBytes;
        copy_row(address, from + u64{source_.row_bytes} * static_cast<u32>(indices[i]),
                 indices[i] >= 0, bytes_left);
      }
    }
  }

  /// A line that does not exist gets 0.
  __forceinline__ void copy_scales(u32 to, i32 depth) const {
    if constexpr (kSide.scale_run > 0) {
      const Scales& scales = source_.scales;
      const float* const of_stage =
          scales_ + scales.block_depth.divide(depth) * scales.depth_stride;
      constexpr int kOwn = tile::ceil_div(kSide.scales(), 2);
#pragma unroll
      for (int first = 0; first < kOwn; first += 32) {
        const int own = first + tile::lane_index();
        const int place = warp() * kOwn + own;
        const int in_tile = place * kSide.scale_run;
        const int view = kSide.is_paired && in_tile >= kSide.lines ? 1 : 0;
        i32 line = first_ + in_tile - view * kSide.lines;
        if (line >= lines_) line = -1;
        if constexpr (kSide.is_gathered) line = held_[first / 32];
        const i32 block = scales.block_lines.divide(scales.first_lines[view] +
                                                    tile::greater(line, 0) * scales.line_step);
        if (own < kOwn && place < kSide.scales()) {
          tile::copy_async<4>(to + 4 * place, of_stage + block * scales.line_stride,
                              line < 0 ? 0 : 4);
        }
      }
    }
  }

 private:
  static __forceinline__ int warp() { return tile::thread_index() / 32 % 2; }
  static __forceinline__ int first_row() { return warp() * kRows; }

  static __forceinline__ void copy_row(u32 address, u64 from, bool exists, i32 bytes_left) {
#pragma unroll
    for (int slab = 0; slab < (kSide.along_depth ? 1 : kSide.slabs); ++slab) {
#pragma unroll
      for (int panel = 0; panel < (kSide.along_depth ? 1 : tile::panel_count(kSide.lines));
           ++panel) {
        const int skipped = 2 * (slab * kSide.lines + panel * tile::kPanelColumns);
        const u32 to = address + slab * kSide.slab_bytes() + panel * kDepth * tile::kPanelRowBytes;
        const void* const chunk = reinterpret_cast<const void*>(from + skipped);
        if constexpr (kCutsChunks) {
          tile::copy_async<16>(to, exists ? chunk : nullptr,
                               exists ? tile::clamp(bytes_left - skipped, 0, 16) : 0);
        } else {
          tile::copy_async_or_zeros(to, chunk, exists && bytes_left > skipped);
        }
      }
    }
  }

  /// Of this lane's row. Nothing waits for it until it is checked.
  [[nodiscard]] __forceinline__ Integers::Words index_of(i32 first, i32 end) const {
    const i32 row = first + first_row() + tile::lane_index();
    return source_.rows.indices.words(row, row < end);
  }

  const Source& source_;
  const float* scales_ = nullptr;
  i32 first_, lines_;
  i32 held_[kHeld] = {};
  /// Along the depth, the next stage's.
  Integers::Words next_ = {};
};

}  // namespace treadle::matmul
