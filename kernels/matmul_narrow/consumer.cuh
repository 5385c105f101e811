// Which lines and rows a consumer's lane has, and how it reads its weights from a stage.
#pragma once

#include "matmul_narrow/loader.cuh"
#include "matmul_narrow/widen.cuh"

namespace treadle::narrow {

template <int kCount>
struct alignas(4 * kCount) Words {
  u32 values[kCount];
};

template <Config kConfig>
struct Consumer {
  int team, warp, lane;

  /// The first that it multiplies of each stage.
  [[nodiscard]] __forceinline__ int slice() const { return kConfig.uses_wgmma ? 0 : warp; }
  /// Of the first 8 lines of a tile. With the even ones first, eight-byte loads meet no bank twice.
  [[nodiscard]] __forceinline__ int tile_line() const { return lane / 4 % 4 * 2 + lane / 16; }
  /// Of the lane's first tile. With mma.sync, teams take tiles in turn.
  [[nodiscard]] __forceinline__ int line() const {
    return (kConfig.uses_wgmma ? team * kSlices + warp : team) * kTileLines + tile_line();
  }
  /// The row of a block that is column `i` of a product, chosen so that loads meet no bank twice.
  static constexpr int block_row(int i) {
    return kConfig.reads_whole_runs() ? i / 2 + i % 2 * 4 : i;
  }
  [[nodiscard]] __forceinline__ int thread() const { return (team * kSlices + warp) * 32 + lane; }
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
using Sums = float[kConfig.warp_tiles()][kConfig.row_blocks][4];

/// Lines and slices count from the lane's first.
template <Config kConfig>
class StageReader {
  using Wide = Widen<kConfig>;
  using Own = Consumer<kConfig>;
  static constexpr int kScaleStep = kConfig.scale_size() > 1 ? 4 : 1;
  static constexpr int kScalePitch = 4 * kConfig.scale_words();

 public:
  /// In a slice. A run is 32 weights of a line, for which each lane of a quad has 8.
  static constexpr int kRuns = kConfig.is_packed() ? 2 : 1;
  /// A run must lie in one block if its sum is scaled. Else a lane's two share one scale.
  static constexpr bool kWordsAreApart = kRuns == 2 && kConfig.reads_whole_runs();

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
  __forceinline__ StageReader(const Parameters& p, const Item& item, const Own& own)
      : lines_(p.scales), slice_(own.slice()) {
    const int quad_lane = own.lane % 4;
    const int byte = slice_ * kSliceBytes + (kWordsAreApart ? 4 : 8) * quad_lane;
    weights_ = own.line() * kLineBytes + (byte ^ 16 * own.tile_line());
    const int depth = slice_ * 32 * kRuns + (kConfig.scales_weights() ? 16 * quad_lane : 0);
    scales_ =
        kConfig.scales_at() + own.line() * kScalePitch + depth / kConfig.scale_depth() * kScaleStep;
    // Or the compiler works them out again in every step.
    tile::make_opaque(weights_);
    tile::make_opaque(scales_);
    if constexpr (kConfig.scales_are_ragged) {
      // Lines that are 8 apart are equally ragged, and so are the two views.
      ragged_ = (item.start_in(p.scales.batch) +
                 scale_line_offset<kConfig>(p.scales, 0, item.column + own.tile_line())) &
                3;
    }
  }

  [[nodiscard]] __forceinline__ Words<2> words(int stage, int line, int slice = 0) const {
    const auto at = [&](int byte) {
      return stage + line * kLineBytes + (weights_ ^ (slice * kSliceBytes + byte));
    };
    if constexpr (kWordsAreApart) {
      return {{shared_at<u32>(at(0)), shared_at<u32>(at(16))}};
    } else {
      return shared_at<Words<2>>(at(0));
    }
  }

  [[nodiscard]] __forceinline__ u32 scale(int stage, i32 depth, int line, int run,
                                          int slice = 0) const {
    const int at = stage + scales_ + line * kScalePitch +
                   (kConfig.scales_are_long ? 0 : run * kScaleStep) +
                   slice * 32 * kRuns / kConfig.scale_depth();
    if constexpr (kConfig.scale_size() == 1) {
      return shared_at<u32>(kConfig.table_at() + 4 * shared_at<u8>(at + ragged_));
    } else if constexpr (kConfig.scale_size() == 2) {
      using Stored = typename HalfType<kConfig.scales == Scales::kBFloat16>::Type;
      const u32 block = lines_.block_depth.divide(depth + 32 * (slice_ * kRuns + run));
      return tile::bits_of(
          tile::to_float(shared_at<Stored>(at + ((ragged_ + block * lines_.depth_stride) & 2))));
    } else {
      return shared_at<u32>(at);
    }
  }

  /// Writes every other register, as a product's operand has them for one line.
  template <bool kHasLargeScales = false>
  static __forceinline__ void widen_run(u32* weights, const Words<2>& words, int run, u32 scale) {
#pragma unroll
    for (int first = 0; first < 4; first += Wide::kPairs) {
      u32 pairs[Wide::kPairs];
      Wide::template weights<kHasLargeScales>(pairs, words.values[run + first / 2], scale);
#pragma unroll
      for (int j = 0; j < Wide::kPairs; ++j) weights[2 * (first + j)] = pairs[j];
    }
  }

 private:
  const ScaleLines& lines_;
  int slice_;
  /// Bytes by which this lane's lines of scales start after a word.
  int ragged_ = 0;
  // Places in a stage.
  u32 weights_, scales_;
};

}  // namespace treadle::narrow
