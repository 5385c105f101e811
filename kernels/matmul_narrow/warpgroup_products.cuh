// A team's products by wgmma: 64 lines by all the rows.
//
// The widened weights are the operand in registers, in the order in which they lie in their words.
// The tensor cores read A from shared memory, so another warpgroup puts it in that order there.
#pragma once

#include "matmul/unset_sums.cuh"
#include "matmul_narrow/consumer.cuh"
#include "tile/tile.cuh"

namespace treadle::narrow {

/// A panel of A has two runs. In run r, lane q of a quad has its chunk 4r + q, or 2q + r if the
/// weights are packed, and gives pair j of those weights as pair q of chunk 4r + j. So each thread
/// transposes the four chunks of a run.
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
      const Words<4> eight = chunk(kConfig.is_packed() ? 2 * q + run : 4 * run + q);
      Widen<kConfig>::follow_weights(pairs[q], eight.values);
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
  static constexpr int kRuns = StageReader<kConfig>::kRuns;

 public:
  template <class Item>
  __forceinline__ WarpgroupProducts(const Parameters& p, const Item& item,
                                    const Consumer<kConfig>& own)
      : reader_(p, item, own),
        lane_(own.lane),
        depth_begin_(item.depth_begin),
        depth_end_(item.depth_end) {}

  /// A panel's weights are widened while those of the one before are multiplied.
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
      Panel next = read(stage, depth, 0);
      const u32 scales[2] = {next.scales[0], next.scales[1]};
#pragma unroll
      for (int panel = 0; panel < kConfig.panels(); ++panel) {
        const Panel own = next;
        if (panel + 1 < kConfig.panels()) next = read(stage, depth, panel + 1);
        widen(weights[panel % 2], own);
        multiply(values, weights[panel % 2], rows, panel, panel > 0 || last_empty != 0);
        tile::wgmma_wait<1>();
        if (panel == 0 && lane_ == 0 && last_empty != 0) tile::mbarrier_arrive(last_empty);
      }
      if constexpr (kConfig.scales_sums()) {
        finish(values, ring<kConfig>().empty(at));
#pragma unroll
        for (int i = 0; i < 4 * kConfig.row_blocks; ++i) {
          float& sum = sums[0][i / 4][i % 4];
          sum = tile::multiply_add(values[i], tile::float_from_bits(scales[i / 2 % 2]), sum);
        }
      } else {
        last_empty = ring<kConfig>().empty(at);
      }
      at.advance();
      depth += kConfig.stage_depth();
    } while (depth < depth_end_);
    if constexpr (!kConfig.scales_sums()) {
      finish(values, last_empty);
#pragma unroll
      for (int i = 0; i < 4 * kConfig.row_blocks; ++i) sums[0][i / 4][i % 4] = values[i];
    }
  }

 private:
  /// The weights of the lane's two lines that meet one panel of A, which are two runs.
  struct Panel {
    Words<2> words[2][2];
    u32 scales[2];
  };

  [[nodiscard]] __forceinline__ Panel read(int stage, i32 depth, int panel) const {
    Panel own = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < 2 / kRuns; ++i)
        own.words[half][i] = reader_.words(stage, 8 * half, 2 / kRuns * panel + i);
      if (kConfig.scales_weights() || (kConfig.scales_sums() && panel == 0))
        own.scales[half] = reader_.scale(stage, depth, 8 * half, 0, panel);
    }
    return own;
  }

  __forceinline__ void widen(u32 (&weights)[16], const Panel& panel) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      reader_.widen_run(&weights[i / 2 * 8 + i % 2], panel.words[i % 2][i / 2 / kRuns],
                        i / 2 % kRuns, panel.scales[i % 2]);
    }
#pragma unroll
    for (u32& pair : weights) tile::pin(pair);
  }

  /// Awaits the products, and releases their stage.
  __forceinline__ void finish(float (&values)[4 * kConfig.row_blocks], u32 empty) const {
    tile::wgmma_wait<0>();
    if (lane_ == 0) tile::mbarrier_arrive(empty);
#pragma unroll
    for (float& value : values) tile::pin(value);
  }

  static __forceinline__ void multiply(float* sums, const u32* weights, tile::u64 rows, int panel,
                                       bool accumulate) {
    tile::u64 descriptors[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      // Adding to the low word alone takes half the instructions.
      const u32 low = static_cast<u32>(rows) + (panel * kConfig.panel_bytes() + 32 * i) / 16;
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
