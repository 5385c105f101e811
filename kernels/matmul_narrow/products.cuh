// One warp's products by mma.sync: its slice of each stage's depth, for its team's tiles and all
// the rows.
//
// The weights are the 16-row operand of mma.sync. A sum does not care in which order it meets the
// depth, so a lane takes whole words of a line as they lie, and the elements of A that match them.
#pragma once

#include "matmul_narrow/consumer.cuh"
#include "tile/ptx/mma.cuh"

namespace treadle::narrow {

template <Config kConfig>
class Products {
  using Wide = Widen<kConfig>;
  using Own = Consumer<kConfig>;
  static constexpr int kRuns = StageReader<kConfig>::kRuns;

 public:
  template <class Item>
  __forceinline__ Products(const Parameters& p, const Item& item, const Own& own)
      : reader_(p, item, own),
        own_(own),
        depth_begin_(item.depth_begin),
        depth_end_(item.depth_end) {
    const int quad_lane = own.lane % 4;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const int chunk = kConfig.reads_whole_runs() ? 4 * run + quad_lane : 2 * quad_lane + run;
      rows_[run] =
          row_chunk_at<kConfig>(Own::block_row(own.lane / 4), 4 * kRuns * own.slice() + chunk);
      tile::make_opaque(rows_[run]);
    }
  }

  __forceinline__ void sum(Sums<kConfig>& sums, tile::RingPosition<kConfig.stages>& at) const {
    constexpr int kMost = kConfig.warp_tiles();
    // Two loops, since a branch in one would keep the tiles' instructions from mixing.
    if (own_.has_tile(kMost - 1)) {
      sum_tiles<kMost>(sums, at);
    } else {
      sum_tiles<kMost - 1>(sums, at);
    }
  }

 private:
  template <int kTiles>
  __forceinline__ void sum_tiles(Sums<kConfig>& sums,
                                 tile::RingPosition<kConfig.stages>& at) const {
    i32 depth = depth_begin_;
    u32 last_empty = 0;
#pragma unroll 1
    do {
      // The last step's products have used all that it read. Releasing it there would take a fence.
      if (own_.lane == 0 && last_empty != 0) tile::mbarrier_arrive(last_empty);
      ring<kConfig>().wait_full(at);
      if constexpr (kTiles > 0) add_stage<kTiles>(sums, at.stage * kConfig.stage_bytes(), depth);
      tile::sync_warp();
      last_empty = ring<kConfig>().empty(at);
      at.advance();
      depth += kConfig.stage_depth();
    } while (depth < depth_end_);
    tile::fence_async_shared();
    tile::sync_warp();
    if (own_.lane == 0) tile::mbarrier_arrive(last_empty);
  }

  template <int kTiles>
  __forceinline__ void add_stage(Sums<kConfig>& sums, int stage, i32 depth) const {
    Words<2> words[kTiles][2];
    u32 scales[kTiles][2] = {};
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      const int line = Own::line_after(i / 2, i % 2);
      if constexpr (kConfig.scales_weights())
        scales[i / 2][i % 2] = reader_.scale(stage, depth, line, 0);
      words[i / 2][i % 2] = reader_.words(stage, line);
    }
    if constexpr (kConfig.folds_bias()) {
      u32 all = 0;
#pragma unroll
      for (const auto& two : scales) all |= two[0] | two[1];
      if (tile::any_lane(Wide::is_large(all))) [[unlikely]] {
        return add_runs<kTiles, true>(sums, stage, depth, words, scales);
      }
    }
    add_runs<kTiles, false>(sums, stage, depth, words, scales);
  }

  template <int kTiles, bool kHasLargeScales>
  __forceinline__ void add_runs(Sums<kConfig>& sums, int stage, i32 depth,
                                const Words<2> (&words)[kTiles][2],
                                u32 (&scales)[kTiles][2]) const {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      Words<4> rows[kConfig.row_blocks];
#pragma unroll
      for (int block = 0; block < kConfig.row_blocks; ++block) {
        const auto eight =
            shared_at<Words<4>>(stage + rows_[run] + block * kBlockRows * tile::kPanelRowBytes);
        Wide::follow_weights(rows[block].values, eight.values);
      }
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        u32 weights[8];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          reader_.template widen_run<kHasLargeScales>(weights + half, words[tile][half], run,
                                                      scales[tile][half]);
          if constexpr (kConfig.scales_sums()) {
            scales[tile][half] = reader_.scale(stage, depth, Own::line_after(tile, half), run);
          }
        }
#pragma unroll
        for (int block = 0; block < kConfig.row_blocks; ++block) {
          add_run(sums[tile][block], weights, rows[block], scales[tile]);
        }
      }
    }
  }

  static __forceinline__ void add_run(float (&sums)[4], const u32 (&weights)[8],
                                      const Words<4>& row, const u32 (&scales)[2]) {
    float unscaled[4] = {};
    float* const target = kConfig.scales_sums() ? unscaled : sums;
    tile::mma<typename Wide::Element>(target, weights, row.values);
    tile::mma<typename Wide::Element>(target, weights + 4, row.values + 2);
    if constexpr (kConfig.scales_sums()) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        sums[i] = tile::multiply_add(unscaled[i], tile::float_from_bits(scales[i / 2]), sums[i]);
      }
    }
  }

  StageReader<kConfig> reader_;
  Own own_;
  i32 depth_begin_, depth_end_;
  /// Places in a stage.
  u32 rows_[kRuns];
};

}  // namespace treadle::narrow
