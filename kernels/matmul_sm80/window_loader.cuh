// Brings a convolution's windows as the left side. A tap in the padding is outside the side, as a
// chunk past an edge is, so it becomes zeros whatever a prologue would make of it.
#pragma once

#include "matmul_sm80/loader.cuh"
#include "matmul_sm80/windows.h"

namespace treadle::matmul_sm80 {

/// Puts constants for what the kernel was compiled to know, so that their arithmetic folds away.
template <int kRank, bool kDivides>
__forceinline__ Windows simplified(Windows windows) {
  constexpr tile::Divisor kOne = tile::Divisor::of(1);
#pragma unroll
  for (int i = 0; i < 3; ++i) {
    if (i < 3 - kRank) windows.taps.axes[i] = {kOne, kOne, {0, 0, 0, 1}, kOne, 1};
    if (!kDivides) windows.taps.axes[i].divisor = kOne;
  }
  return windows;
}

/// Where in the image this thread's chunks are. It stands in for MatrixPlaces.
template <Config kConfig>
class WindowPlaces {
  using Own = Chunks<kConfig, true>;
  static_assert(Own::kSide.along_depth && Own::kSide.views == 1);

 public:
  template <int kBatchDims>
  __forceinline__ WindowPlaces(const Windows& windows, const Tile<kBatchDims>& at)
      : windows_(windows), depth_(at.depth), group_(at.batch[0]) {
#pragma unroll
    for (int chunk = 0; chunk < Own::kCount; ++chunk) {
      // A row past the edge repeats the last. Its sums are not stored.
      const i32 row = tile::lesser(Own::row() + chunk * Own::kPassRows, at.left.count - 1);
      own_[chunk] = windows.taps.window(at.left.first + row);
    }
  }

  [[nodiscard]] __forceinline__ conv::Pixel pixel(int chunk, i32 depth, i32 neighbour = 0) const {
    return windows_.taps.source(own_[chunk],
                                windows_.channels.divide(depth_.first + column(depth, neighbour)));
  }
  [[nodiscard]] __forceinline__ i32 channel(i32 depth, i32 neighbour = 0) const {
    return windows_.channels.remainder(depth_.first + column(depth, neighbour));
  }
  [[nodiscard]] __forceinline__ bool is_inside(int chunk, i32 depth, i32 neighbour = 0) const {
    return pixel(chunk, depth, neighbour).exists() & (column(depth, neighbour) < depth_.count);
  }

  /// For a Program over (G, N, D, H, W, C / G). A chunk outside has the place of one inside.
  template <class Program>
  [[nodiscard]] __forceinline__ auto of(int chunk, i32 depth, i32 neighbour = 0) const {
    const conv::Pixel found = pixel(chunk, depth, neighbour);
    pointwise::Position<Program::kConfig> place = {};
    place.at[0] = channel(depth, neighbour);
#pragma unroll
    for (int i = 0; i < 3; ++i) place.at[3 - i] = tile::greater(found.at[i], 0);
    place.at[4] = found.image;
    place.at[5] = group_;
    return place;
  }

 private:
  static __forceinline__ i32 column(i32 depth, i32 neighbour) {
    return depth + Own::column() + neighbour * Own::kChunk;
  }

  const Windows& windows_;
  Range depth_;
  i32 group_;
  conv::Pixel own_[Own::kCount];
};

template <Config kConfig>
class WindowLoader {
  using Own = Chunks<kConfig, true>;

 public:
  template <int kBatchDims>
  __forceinline__ WindowLoader(const Parameters& parameters, const Tile<kBatchDims>& at,
                               const Windows& windows)
      : places_(windows, at), image_(windows.image), source_(at.start_of(parameters.left)) {}

  /// As in Loader.
  __forceinline__ void fill(u32 stage, int part, int parts) {
    const u32 shared = tile::shared_address(tile::shared_memory());
#pragma unroll
    for (int chunk = 0; chunk < Own::kCount; ++chunk) {
      if (!Own::is_due(chunk, part, parts)) continue;
      tile::copy_async_or_zeros(
          shared + Own::offset_of(stage + Own::first_offset(), chunk),
          source_ + image_.offset(places_.pixel(chunk, filled_), places_.channel(filled_)),
          places_.is_inside(chunk, filled_));
    }
    if (part + 1 == parts) filled_ += kConfig.depth();
  }

 private:
  WindowPlaces<kConfig> places_;
  const conv::Image& image_;
  const u8* source_;
  i32 filled_ = 0;
};

}  // namespace treadle::matmul_sm80
