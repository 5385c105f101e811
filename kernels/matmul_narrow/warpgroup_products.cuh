// A team's products by wgmma, for weights that carry their scales: 64 lines by all the rows.
//
// The widened weights are the operand in registers, in the order in which they lie in their words.
// The tensor cores read A from shared memory, so another warpgroup puts it in that order there.
#pragma once

#include "matmul/unset_sums.cuh"
#include "matmul_narrow/consumer.cuh"
#include "tile/tile.cuh"

namespace treadle::narrow {

/// A slice has one panel of A. Lane q of a quad has chunk 2q + r of it in run r, and gives pair j
/// of those weights as pair q of chunk 4r + j. So each thread transposes the four chunks of a run.
template <Config kConfig>
__forceinline__ void reorder_stage(int stage, u32 thread) {
  constexpr int kPanelRows = kConfig.panels() * kConfig.rows();
  const u32 run = thread / 16 % 2;
  const u32 first_row = thread / 32 * 16 + thread % 16;
#pragma unroll 1
  for (int more = 0; more < kPanelRows; more += kLoaderThreads / 2) {
    if (kPanelRows % (kLoaderThreads / 2) != 0 && first_row + more >= kPanelRows) break;
    const auto chunk = [&](u32 i) -> Words<4>& {
      return shared_at<Words<4>>(stage + more * tile::kPanelRowBytes +
                                 row_chunk_at<kConfig>(first_row, i));
    };
    u32 pairs[4][4];
#pragma unroll
    for (int q = 0; q < 4; ++q) {
      const Words<4> eight = chunk(2 * q + run);
      Widen<kConfig>::follow_nibbles(pairs[q], eight.values);
    }
    tile::sync_warp();
#pragma unroll
    for (int j = 0; j < 4; ++j)
      chunk(4 * run + j) = {{pairs[0][j], pairs[1][j], pairs[2][j], pairs[3][j]}};
  }
}

template <Config kConfig, int kBatchDims>
__forceinline__ void reorder_items(const Parameters& p, u32 thread) {
  tile::RingPosition<kConfig.stages> at;
  for_each_item<kConfig, kBatchDims>(p, [&](const Item<kBatchDims>& item) {
#pragma unroll 1
    for (i32 depth = item.depth_begin; depth < item.depth_end; depth += kConfig.stage_depth()) {
      ring<kConfig>().wait_full(at);
      reorder_stage<kConfig>(at.stage * kConfig.stage_bytes(), thread);
      tile::fence_async_shared();
      tile::sync_warp();
      if (thread % 32 == 0) tile::mbarrier_arrive(reordered<kConfig>().full(at));
      at.advance();
    }
  });
}

template <Config kConfig>
class WarpgroupProducts {
  using Element = typename Widen<kConfig>::Element;
  using Rows = tile::SharedTile<Element, kConfig.rows(), kConfig.stage_depth()>;

 public:
  template <class Item>
  __forceinline__ WarpgroupProducts(const Parameters& p, const Item& item,
                                    const Consumer<kConfig>& own)
      : reader_(p, item, own),
        lane_(own.lane),
        depth_begin_(item.depth_begin),
        depth_end_(item.depth_end) {}

  /// A slice is widened while the one before is multiplied.
  __forceinline__ void sum(Sums<kConfig>& sums, tile::RingPosition<kConfig.stages>& at) const {
    float values[4 * kConfig.row_blocks];
    matmul::define_if_needed(values);
    u32 weights[2][16];
    const tile::u64 first_rows =
        Rows{tile::shared_address(tile::shared_memory()) + kConfig.rows_at()}
            .descriptor_along_columns(0);
    u32 last_empty = 0;
    i32 depth = depth_begin_;
#pragma unroll 1
    do {
      reordered<kConfig>().wait_full(at);
      const int stage = at.stage * kConfig.stage_bytes();
      const tile::u64 rows = first_rows + at.stage * (kConfig.stage_bytes() / 16);
      Slice next = read(stage, 0);
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        const Slice own = next;
        if (slice + 1 < kSlices) next = read(stage, slice + 1);
        widen(weights[slice % 2], own);
        multiply(values, weights[slice % 2], rows, slice, slice > 0 || last_empty != 0);
        tile::wgmma_wait<1>();
        if (slice == 0 && lane_ == 0 && last_empty != 0) tile::mbarrier_arrive(last_empty);
      }
      last_empty = ring<kConfig>().empty(at);
      at.advance();
      depth += kConfig.stage_depth();
    } while (depth < depth_end_);
    tile::wgmma_wait<0>();
    if (lane_ == 0) tile::mbarrier_arrive(last_empty);
#pragma unroll
    for (int i = 0; i < 4 * kConfig.row_blocks; ++i) {
      tile::pin(values[i]);
      sums[0][i / 4][i % 4] = values[i];
    }
  }

 private:
  /// Of the lane's two lines.
  struct Slice {
    Words<2> words[2];
    u32 scales[2];
  };

  [[nodiscard]] __forceinline__ Slice read(int stage, int slice) const {
    return {{reader_.words(stage, 0, slice), reader_.words(stage, 8, slice)},
            {reader_.scale(stage, 0, 0, 0, slice), reader_.scale(stage, 0, 8, 0, slice)}};
  }

  __forceinline__ void widen(u32 (&weights)[16], const Slice& slice) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      reader_.widen_run(&weights[i / 2 * 8 + i % 2], slice.words[i % 2], i / 2,
                        slice.scales[i % 2]);
    }
#pragma unroll
    for (u32& pair : weights) tile::pin(pair);
  }

  static __forceinline__ void multiply(float* sums, const u32* weights, tile::u64 rows, int slice,
                                       bool accumulate) {
    tile::u64 descriptors[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      // Adding to the low word alone takes half the instructions.
      const u32 low = static_cast<u32>(rows) + (slice * kConfig.panel_bytes() + 32 * i) / 16;
      descriptors[i] = rows >> 32 << 32 | low;
    }
    tile::wgmma_fence();
    tile::Wgmma<kConfig.rows()>::template four_from_registers<Element, false>(
        sums, weights, descriptors, accumulate);
    tile::wgmma_commit();
  }

  StageReader<kConfig> reader_;
  int lane_;
  i32 depth_begin_, depth_end_;
};

}  // namespace treadle::narrow
