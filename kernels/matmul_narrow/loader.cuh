// Fills the stages. TMA brings the weights, and the rows of A unless they are gathered. Those and
// the scales, which TMA would need aligned, come by cp.async.
#pragma once

#include "matmul_narrow/items.cuh"
#include "tile/ptx/copy.cuh"
#include "tile/ptx/tma.cuh"
#include "tile/row_window.h"

namespace treadle::narrow {

template <Config kConfig>
class WeightLoader {
 public:
  template <class Item>
  __forceinline__ WeightLoader(const Parameters& p, const Item& item)
      : map_(p.weight_map),
        bytes_(kConfig.rows_at() + (kConfig.gathers ? 0 : p.a.box_rows * kConfig.row_bytes())) {
#pragma unroll
    for (int view = 0; view < kConfig.products; ++view) {
      boxes_[view] =
          tile::row_box({p.b.line_stride, kConfig.columns()},
                        item.start_in(p.b.batch) + p.b.view_offsets[view], item.column, p.columns);
    }
  }

  __forceinline__ void load(u32 stage, i32 depth, u32 full) const {
    tile::mbarrier_arrive_expecting(full, bytes_);
#pragma unroll
    for (int view = 0; view < kConfig.products; ++view) {
      const tile::RowBox& box = boxes_[view];
      const int at[5] = {depth >> (kConfig.is_packed() ? 2 : 1), 0, box.row, box.fine, box.coarse};
      const u32 destination = stage + view * kConfig.columns() * kLineBytes;
      if constexpr (kConfig.reads_once) {
        tile::tma_load_once(destination, map_, at, full);
      } else {
        tile::tma_load(destination, map_, at, full);
      }
    }
  }

 private:
  const tile::TensorMap& map_;
  /// That TMA brings to a stage, with the rows of A.
  int bytes_;
  tile::RowBox boxes_[kConfig.products];
};

template <Config kConfig>
class RowLoader {
 public:
  template <class Item>
  __forceinline__ RowLoader(const Parameters& p, const Item& item)
      : map_(p.row_map),
        box_(tile::row_box({p.a.row_stride / 2, p.a.box_rows}, item.start_in(p.a.batch) / 2,
                           item.row, item.row_end)) {}

  __forceinline__ void load(u32 stage, i32 depth, int panel, u32 full) const {
    tile::tma_load(stage + kConfig.rows_at() + panel * kConfig.panel_bytes(), map_,
                   {depth + panel * tile::kPanelColumns, 0, box_.row, box_.fine, box_.coarse},
                   full);
  }

 private:
  const tile::TensorMap& map_;
  tile::RowBox box_;
};

/// Rows past the end are not written. What lies there reaches only their own sums.
template <Config kConfig>
class RowGatherer {
  static constexpr int kChunks = kConfig.row_bytes() / 16;
  static constexpr int kRowStep = kLoaderThreads / kChunks;
  static constexpr int kCopies = kConfig.rows() / kRowStep;

 public:
  template <class Item>
  __forceinline__ RowGatherer(const Parameters& p, const Item& item) : p_(p) {
    if constexpr (kConfig.gathers) {
      const u32 thread = tile::thread_index();
      const int row = thread / kChunks;
      const int chunk = thread % kChunks;
      source_ = p.a.address + 16 * chunk;
      destination_ = row_chunk_at<kConfig>(row, chunk);
      own_depth_ = 8 * chunk;
      rows_left_ = item.row_end - item.row - row;
#pragma unroll
      for (int i = 0; i < kCopies; ++i) {
        gathered_[i] = p.gather[tile::lesser(item.row + row + i * kRowStep, item.row_end - 1)];
      }
    }
  }

  template <bool kIsInside>
  __forceinline__ void load(u32 stage, i32 depth) const {
    const int bytes = kIsInside ? 16 : 2 * tile::clamp(p_.depth - depth - own_depth_, 0, 8);
    const u8* const source = bytes > 0 ? source_ + 2U * depth : p_.a.address;
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const int row = i * kRowStep;
      if (row >= rows_left_) continue;
      const i32 from = gathered_[i];
      tile::copy_async<16>(stage + (destination_ ^ row % 8 * 16) + row * tile::kPanelRowBytes,
                           source + i64{tile::greater(from, 0)} * p_.a.row_stride,
                           from < 0 ? 0 : bytes);
    }
  }

 private:
  const Parameters& p_;
  const u8* source_ = nullptr;
  u32 destination_ = 0;
  i32 own_depth_ = 0, rows_left_ = 0;
  i32 gathered_[kCopies] = {};
};

/// Of the first scale of a column of one view, from its batch's first.
template <Config kConfig>
__forceinline__ u32 scale_line_offset(const ScaleLines& scales, int view, i32 column) {
  const i32 first =
      kConfig.products > 1 && view > 0 ? scales.first_lines[1] : scales.first_lines[0];
  const u32 line = scales.block_lines.divide(first + column * scales.line_step);
  if constexpr (kConfig.scales_are_swizzled) {
    return line / 128 * scales.line_stride + line % 32 * 16 + line % 128 / 32 * 4;
  } else {
    return line * scales.line_stride;
  }
}

/// Copies whole words, so a ragged line keeps its place within the first. Scales past the end of a
/// line become zero bytes, which no format takes for NaN.
template <Config kConfig>
class ScaleLoader {
  static constexpr int kBytes = kConfig.scale_copy_bytes;
  static constexpr int kPieces = tile::greater(4 * kConfig.scale_words() / kBytes, 1);
  static constexpr int kLineStep = kLoaderThreads / kPieces;
  static constexpr int kCopies = tile::ceil_div(kConfig.lines(), kLineStep);

 public:
  template <class Item>
  __forceinline__ ScaleLoader(const Parameters& p, const Item& item) : scales_(p.scales) {
    const u32 thread = tile::thread_index();
    piece_ = thread % kPieces;
    const int first_line = thread / kPieces;
    const i64 start = item.start_in(scales_.batch);
    const u32 spill = kConfig.scales_are_ragged ? start & 3 : 0;
    source_ = scales_.address + start - spill;
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const int line = first_line + i * kLineStep;
      const int view = kConfig.products > 1 && line >= kConfig.columns() ? 1 : 0;
      const i32 column = tile::lesser(item.column + line - view * kConfig.columns(), p.columns - 1);
      offsets_[i] = spill + scale_line_offset<kConfig>(scales_, view, column);
    }
  }

  template <bool kIsInside>
  __forceinline__ void load(u32 stage, i32 depth) const {
    constexpr int kSize = kConfig.scale_size();
    // The first scale of this thread's piece, and its distance from the line's.
    i32 first = 0;
    u32 distance = 0;
    if constexpr (kSize > 1) {
      first = scales_.block_depth.divide(depth + piece_ * kConfig.scale_depth());
      distance = first * scales_.depth_stride;
    } else {
      first = static_cast<u32>(depth) / kConfig.scale_depth() + kBytes * piece_;
      distance = kConfig.scales_are_swizzled ? first * 128 : first;
    }
    const int left = kIsInside ? kBytes : scales_.count - first;
    const u32 destination = stage + kConfig.scales_at() + kBytes * tile::thread_index();
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const u32 offset = offsets_[i] + distance;
      const int before = kConfig.scales_are_ragged ? offset & 3 : 0;
      const int bytes = kSize == 1 ? tile::clamp(before + left, 0, kBytes)
                        : left > 0 ? before + kSize
                                   : 0;
      const int copies = tile::lesser(kLineStep, kConfig.lines() - i * kLineStep) * kPieces;
      if (copies < kLoaderThreads && tile::thread_index() >= copies) continue;
      tile::copy_async<kBytes>(destination + kBytes * kPieces * kLineStep * i,
                               bytes > 0 ? source_ + distance + offsets_[i] - before : source_,
                               bytes);
    }
  }

 private:
  const ScaleLines& scales_;
  const u8* source_;
  int piece_;
  u32 offsets_[kCopies];
};

template <Config kConfig, int kBatchDims>
__forceinline__ void load_items(const Parameters& p, int warp) {
  // The last word of a ragged line's one-byte scales lies beyond the stage.
  constexpr bool kOverruns = kConfig.scales_are_ragged && kConfig.scale_size() == 1;
  constexpr int kReach = kConfig.stage_depth() + (kOverruns ? 4 * kConfig.scale_depth() : 0);
  tile::RingPosition<kConfig.stages> at;
  for_each_item<kConfig, kBatchDims>(p, [&](const Item<kBatchDims>& item) {
    const WeightLoader<kConfig> weights(p, item);
    const RowLoader<kConfig> rows(p, item);
    const RowGatherer<kConfig> gathered(p, item);
    const ScaleLoader<kConfig> scales(p, item);
#pragma unroll 1
    for (i32 depth = item.depth_begin; depth < item.depth_end; depth += kConfig.stage_depth()) {
      const u32 stage =
          tile::shared_address(tile::shared_memory()) + at.stage * kConfig.stage_bytes();
      const u32 full = ring<kConfig>().full(at);
      ring<kConfig>().sleep_until_empty(at);
      if (warp == 0 && tile::elect_one()) weights.load(stage, depth, full);
      if (!kConfig.gathers && warp < kConfig.panels() && tile::elect_one())
        rows.load(stage, depth, warp, full);
      const auto copy = [&]<bool kIsInside> {
        if constexpr (kConfig.scales != Scales::kNone)
          scales.template load<kIsInside>(stage, depth);
        if constexpr (kConfig.gathers) gathered.template load<kIsInside>(stage, depth);
      };
      // Clipping takes most of a copy's instructions, and only the end of the depth needs it.
      if (depth + kReach <= p.depth) {
        copy.template operator()<true>();
      } else {
        copy.template operator()<false>();
      }
      tile::mbarrier_arrive_after_copies(full);
      at.advance();
    }
  });
  tile::copy_commit();
  tile::copy_wait<0>();
}

}  // namespace treadle::narrow
