// Both operands' way into the stages, when one is a convolution's windows.
#pragma once

#include "matmul/loader.cuh"
#include "tile/ptx/im2col.cuh"

namespace treadle::matmul {

template <Config kConfig, int kBatchDims>
class WindowLoader {
  static constexpr bool kIsLeft = kConfig.left_is_image();
  static constexpr int kRank = kConfig.window_rank;
  static constexpr Side kImage = kConfig.image();
  static constexpr int kPanels =
      kConfig.windows == Windows::kRows ? 1 : tile::panel_count(kImage.span());

 public:
  __forceinline__ WindowLoader(const Parameters& p, const Tile<kBatchDims>& own)
      : map_(kIsLeft ? p.left.maps[0] : p.right.maps[0]),
        walk_(walk_of(p)),
        own_(own),
        other_(p, own) {
    if constexpr (kConfig.windows == Windows::kRows) {
      taps_[0] = tap_at(kConfig.is_split ? own.depth_begin : 0);
    } else {
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        taps_[panel] = tap_at((kIsLeft ? own.row : own.column) + panel * tile::kPanelColumns);
      }
    }
  }

  /// For each of the tile's stages in turn.
  __forceinline__ void load(u32 left, u32 right, i32 depth, u32 full) {
    const int half = kImage.sharers > 1 ? tile::block_index() % 2 * kConfig.box_pixels() : 0;
    const u32 image = (kIsLeft ? left : right) + half * tile::kPanelRowBytes;
    const u32 other = kIsLeft ? right : left;
    if constexpr (kConfig.windows == Windows::kRows) {
      // A phase without taps has a stage of zeros.
      const bool is_empty = kConfig.has_phases() && own_.depth_end == 0;
      const Tap& tap = taps_[0];
      send(image, (kIsLeft ? own_.row : own_.column) + half, tap, is_empty, full);
      other_.load(other, tap.channel, is_empty ? 0 : walk_.channels, full, tap.filter_start);
      advance(taps_[0]);
    } else {
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        send(image + panel * kDepth * tile::kPanelRowBytes, depth + half, taps_[panel], false,
             full);
      }
      other_.load(other, depth, own_.depth_end, full);
    }
  }

 private:
  struct Tap {
    i32 channel;
    int offsets[kRank];
    i64 filter_start;
    /// Taps from this one to the end of each axis.
    i32 remaining[kRank];
  };

  [[nodiscard]] __forceinline__ const PhaseTaps& taps_along(int axis) const {
    i32 phase = kConfig.has_phases() ? own_.batch[1] : 0;
#pragma unroll
    for (int i = 0; i < axis; ++i) phase = walk_.axes[i].phases.divide(phase);
    return walk_.axes[axis].taps[walk_.axes[axis].phases.remainder(phase)];
  }

  /// Dividing at each stage would make this thread slower than a narrow tile's products.
  __forceinline__ void advance(Tap& tap) const {
    if ((tap.channel += kDepth) < walk_.channels) return;
    tap.channel = 0;
#pragma unroll
    for (int i = 0; i < kRank; ++i) {
      const WalkAxis& axis = walk_.axes[i];
      tap.offsets[i] += axis.offset_step;
      tap.filter_start += axis.filter_step;
      if (--tap.remaining[i] > 0) return;
      const i32 count = tap.remaining[i] = taps_along(i).divisor.value;
      tap.offsets[i] -= count * axis.offset_step;
      tap.filter_start -= count * axis.filter_step;
    }
  }

  /// At a place along a window's line. One past the end wraps around.
  [[nodiscard]] __forceinline__ Tap tap_at(u32 place) const {
    Tap tap = {walk_.blocks.remainder(place / kDepth) * kDepth, {}, 0, {}};
    i32 rest = walk_.blocks.divide(place / kDepth);
#pragma unroll
    for (int i = 0; i < kRank; ++i) {
      const WalkAxis& axis = walk_.axes[i];
      const PhaseTaps& taps = taps_along(i);
      const i32 index = taps.divisor.remainder(rest);
      rest = taps.divisor.divide(rest);
      tap.remaining[i] = taps.divisor.value - index;
      tap.offsets[i] = taps.offset + index * axis.offset_step;
      tap.filter_start += taps.filter_start + index * axis.filter_step;
    }
    return tap;
  }

  __forceinline__ void send(u32 to, i32 window, const Tap& tap, bool is_empty, u32 full) const {
    const i32 group = own_.batch[0];
    int at[kRank + 2];
    at[0] = (tap.channel + group * walk_.group_channels) >>
            (kConfig.left_format == Format::kTf32 ? 1 : 0);
#pragma unroll
    for (int i = 0; i < kRank; ++i) {
      const WalkAxis& axis = walk_.axes[i];
      at[1 + i] = axis.corner + axis.windows.remainder(window) * axis.stride;
      window = axis.windows.divide(window);
    }
    at[kRank + 1] = is_empty ? walk_.images : window + group * walk_.group_images;
    tile::tma_load_pixels<kImage.sharers == 2 ? 0b11 : 0, kRank>(to, map_, at, tap.offsets, full);
  }

  const tile::TensorMap& map_;
  const WindowWalk& walk_;
  const Tile<kBatchDims>& own_;
  SideLoader<kConfig, !kIsLeft> other_;
  /// Of the next stage if the windows are rows, and else of each panel.
  Tap taps_[kPanels];
};

}  // namespace treadle::matmul
