// One warp's products: its slice of each stage's depth, for its team's tiles and all the rows.
//
// The weights are the 16-row operand of mma.sync. A sum does not care in which order it meets the
// depth, so a lane takes whole words of a line as they lie, and the elements of A that match them.
#pragma once

#include "matmul_narrow/items.cuh"
#include "matmul_narrow/loader.cuh"
#include "matmul_narrow/widen.cuh"
#include "tile/ptx/mma.cuh"

namespace treadle::narrow {

template <int kCount>
struct alignas(4 * kCount) Words {
  u32 values[kCount];
};

template <Config kConfig>
struct Consumer {
  int team, slice, lane;

  /// Of the first 8 lines of a tile. With the even ones first, eight-byte loads meet no bank twice.
  [[nodiscard]] __forceinline__ int tile_line() const { return lane / 4 % 4 * 2 + lane / 16; }
  /// Of the lane's first tile. Teams take tiles in turn.
  [[nodiscard]] __forceinline__ int line() const { return team * kTileLines + tile_line(); }
  [[nodiscard]] __forceinline__ int thread() const { return (team * kSlices + slice) * 32 + lane; }
  static constexpr int line_after(int tile, int half) {
    return tile * kConfig.teams * kTileLines + 8 * half;
  }
  [[nodiscard]] __forceinline__ bool has_tile(int tile) const {
    return (tile + 1) * kConfig.teams <= kConfig.products * kConfig.tiles ||
           tile * kConfig.teams + team < kConfig.products * kConfig.tiles;
  }
  static __forceinline__ void sync() { tile::named_barrier_sync(1, kConfig.consumer_threads()); }
};

template <Config kConfig>
using Sums = float[kConfig.team_tiles()][kConfig.row_blocks][4];

template <Config kConfig>
class Products {
  using Wide = Widen<kConfig>;
  using Own = Consumer<kConfig>;
  /// A run is the 32 weights of a line for which each lane of a quad has 8.
  static constexpr int kRuns = kConfig.is_packed() ? 2 : 1;
  /// A run must lie in one block if its sum is scaled. Else a lane's two share one scale.
  static constexpr bool kRunsAreWhole = kRuns == 2 && kConfig.scales_sums();
  static constexpr int kScaleStep = kConfig.scale_size() > 1 ? 4 : 1;
  static constexpr int kScalePitch = 4 * kConfig.scale_words();

 public:
  /// Every consumer calls this once, before its first item.
  static __forceinline__ void fill_table(const Own& own) {
    if constexpr (kConfig.scale_size() == 1) {
#pragma unroll
      for (int first = 0; first < 256; first += kConfig.consumer_threads()) {
        const int code = first + own.thread();
        if (code < 256) shared_at<u32>(kConfig.table_at() + 4 * code) = Wide::value_of_scale(code);
      }
      Own::sync();
    }
  }

  template <class Item>
  __forceinline__ Products(const Parameters& p, const Item& item, const Own& own)
      : lines_(p.scales), own_(own), depth_begin_(item.depth_begin), depth_end_(item.depth_end) {
    const int quad_lane = own.lane % 4;
    const int row = own.lane / 4;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const int byte =
          own.slice * kSliceBytes + (kRunsAreWhole ? 16 * run + 4 * quad_lane : 8 * quad_lane);
      weights_[run] = own.line() * kLineBytes + (byte ^ 16 * own.tile_line());
      const int chunk = kRuns == 1 ? byte / 8 : byte / 4 + (kRunsAreWhole ? 0 : run);
      rows_[run] = kConfig.rows_at() + row * kConfig.row_bytes() +
                   16 * (chunk ^ row % 2 * kConfig.odd_row_swizzle());
    }
    const int depth = own.slice * 32 * kRuns + (kConfig.scales_weights() ? 16 * quad_lane : 0);
    scales_ =
        kConfig.scales_at() + own.line() * kScalePitch + depth / kConfig.scale_depth() * kScaleStep;
    // Or the compiler works them out again in every step.
    tile::make_opaque(scales_);
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      tile::make_opaque(weights_[run]);
      tile::make_opaque(rows_[run]);
    }
    if constexpr (kConfig.scales_are_ragged) {
      // Lines that are 8 apart are equally ragged, and so are the two views.
      ragged_ = (item.start_in(p.scales.batch) +
                 scale_line_offset<kConfig>(p.scales, 0, item.column + own.tile_line())) &
                3;
    }
  }

  __forceinline__ void sum(Sums<kConfig>& sums, tile::RingPosition<kConfig.stages>& at) const {
    constexpr int kMost = kConfig.team_tiles();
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

  [[nodiscard]] __forceinline__ u32 scale(int stage, i32 depth, int line, int run) const {
    const int at = stage + scales_ + line * kScalePitch + run * kScaleStep;
    if constexpr (kConfig.scale_size() == 1) {
      return shared_at<u32>(kConfig.table_at() + 4 * shared_at<u8>(at + ragged_));
    } else if constexpr (kConfig.scale_size() == 2) {
      using Stored = typename HalfType<kConfig.scales == Scales::kBFloat16>::Type;
      const u32 block = lines_.block_depth.divide(depth + 32 * (own_.slice * kRuns + run));
      return tile::bits_of(
          tile::to_float(shared_at<Stored>(at + ((ragged_ + block * lines_.depth_stride) & 2))));
    } else {
      return shared_at<u32>(at);
    }
  }

  template <int kTiles>
  __forceinline__ void add_stage(Sums<kConfig>& sums, int stage, i32 depth) const {
    Words<2> words[kTiles][2];
    u32 scales[kTiles][2] = {};
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      const int line = Own::line_after(i / 2, i % 2);
      if constexpr (kConfig.scales_weights()) scales[i / 2][i % 2] = scale(stage, depth, line, 0);
      const int at = stage + line * kLineBytes;
      if constexpr (kRunsAreWhole) {
        words[i / 2][i % 2] = {
            {shared_at<u32>(at + weights_[0]), shared_at<u32>(at + weights_[1])}};
      } else {
        words[i / 2][i % 2] = shared_at<Words<2>>(at + weights_[0]);
      }
    }
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      Words<4> rows[kConfig.row_blocks];
#pragma unroll
      for (int block = 0; block < kConfig.row_blocks; ++block) {
        const auto eight =
            shared_at<Words<4>>(stage + rows_[run] + block * kBlockRows * kConfig.row_bytes());
        rows[block] = eight;
        if constexpr (kConfig.is_packed()) Wide::follow_nibbles(rows[block].values, eight.values);
      }
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        u32 weights[8];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          widen_run(weights + half, words[tile][half], run, scales[tile][half]);
          if constexpr (kConfig.scales_sums()) {
            scales[tile][half] = scale(stage, depth, Own::line_after(tile, half), run);
          }
        }
#pragma unroll
        for (int block = 0; block < kConfig.row_blocks; ++block) {
          add_run(sums[tile][block], weights, rows[block], scales[tile]);
        }
      }
    }
  }

  /// Writes every other register, as a product's operand has them for one line.
  static __forceinline__ void widen_run(u32* weights, const Words<2>& words, int run, u32 scale) {
#pragma unroll
    for (int first = 0; first < 4; first += Wide::kPairs) {
      u32 pairs[Wide::kPairs];
      Wide::weights(pairs, words.values[run + first / 2], scale);
#pragma unroll
      for (int j = 0; j < Wide::kPairs; ++j) weights[2 * (first + j)] = pairs[j];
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

  const ScaleLines& lines_;
  Own own_;
  i32 depth_begin_, depth_end_;
  /// Bytes by which this lane's lines of scales start after a word.
  int ragged_ = 0;
  // Places in a stage.
  u32 weights_[kRuns], rows_[kRuns], scales_;
};

}  // namespace treadle::narrow
