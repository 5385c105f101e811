// Brings a convolution's windows as the left side. A tap in the padding is outside the side, as a
// chunk past an edge is, so it becomes zeros whatever a prologue would make of it.
#pragma once

#include "matmul_sm80/loader.cuh"
#include "matmul_sm80/window_walk.cuh"

namespace treadle::matmul_sm80 {

/// Where in the image this thread's chunks are. It stands in for MatrixPlaces. Along the depth a
/// thread keeps its windows and moves through the taps; across it, the other way round.
template <Config kConfig, class Walk>
class WindowPlaces {
  using Own = Chunks<kConfig, true>;
  static constexpr bool kKeepsWindows = Own::kSide.along_depth;
  static_assert(Own::kSide.views == 1);

 public:
  template <int kBatchDims>
  __forceinline__ WindowPlaces(const Walk& walk, const Tile<kBatchDims>& at)
      : walk_(walk), rows_(Own::rows_of(at)), columns_(Own::columns_of(at)), group_(at.batch[0]) {
#pragma unroll
    for (int chunk = 0; kKeepsWindows && chunk < Own::kCount; ++chunk) {
      windows_[chunk] = find_window(chunk, 0);
    }
  }

  [[nodiscard]] __forceinline__ bool is_inside(int chunk, i32 depth, i32 neighbour = 0) const {
    // A line past the edge repeats the last window, and its sums are not stored.
    const bool has_row = kKeepsWindows || Own::row_of(chunk, depth) < rows_.count;
    return walk_.is_in_image(window(chunk, depth), tap(depth, neighbour)) & has_row &
           (Own::column_of(depth, neighbour) < columns_.count);
  }

  /// In bytes, from the group's start.
  [[nodiscard]] __forceinline__ i64 offset(int chunk, i32 depth) const {
    const Spot own = tap(depth, 0);
    return walk_.pixel_offset(window(chunk, depth), own) + own.other * Own::kBytes;
  }

  /// For a Program over (G, N, D, H, W, C / G). A chunk outside has the place of one inside.
  template <class Program>
  [[nodiscard]] __forceinline__ auto of(int chunk, i32 depth, i32 neighbour = 0) const {
    const Spot corner = window(chunk, depth);
    const Spot own = tap(depth, neighbour);
    pointwise::Position<Program::kConfig> place = {};
    place.at[0] = own.other;
#pragma unroll
    for (int i = 0; i < 3; ++i) place.at[3 - i] = walk_.nearest_in_image(corner, own, i);
    place.at[4] = corner.other;
    place.at[5] = group_;
    return place;
  }

 private:
  [[nodiscard]] __forceinline__ Spot find_window(int chunk, i32 depth) const {
    return walk_.window(rows_.first + tile::lesser(Own::row_of(chunk, depth), rows_.count - 1));
  }
  [[nodiscard]] __forceinline__ Spot window(int chunk, i32 depth) const {
    return kKeepsWindows ? windows_[chunk] : find_window(chunk, depth);
  }
  [[nodiscard]] __forceinline__ Spot tap(i32 depth, i32 neighbour) const {
    return walk_.tap(columns_.first + Own::column_of(depth, neighbour));
  }

  const Walk& walk_;
  Range rows_, columns_;
  i32 group_;
  Spot windows_[Own::kCount] = {};
};

template <Config kConfig, class Walk>
class WindowLoader {
  using Own = Chunks<kConfig, true>;

 public:
  template <int kBatchDims>
  __forceinline__ WindowLoader(const Parameters& parameters, const Tile<kBatchDims>& at,
                               const Walk& walk)
      : places_(walk, at), source_(at.start_of(parameters.left)) {}

  /// As in Loader.
  __forceinline__ void fill(u32 stage, int part, int parts) {
    const u32 shared = tile::shared_address(tile::shared_memory());
#pragma unroll
    for (int chunk = 0; chunk < Own::kCount; ++chunk) {
      if (!Own::is_due(chunk, part, parts)) continue;
      tile::copy_async_or_zeros(shared + Own::offset_of(stage + Own::first_offset(), chunk),
                                source_ + places_.offset(chunk, filled_),
                                places_.is_inside(chunk, filled_));
    }
    if (part + 1 == parts) filled_ += kConfig.depth();
  }

 private:
  WindowPlaces<kConfig, Walk> places_;
  const u8* source_;
  i32 filled_ = 0;
};

/// Brings the filter as the right side, but only the taps of the block's phase.
template <Config kConfig, class Walk>
class PhaseFilterLoader {
  using Own = Chunks<kConfig, false>;
  static_assert(Own::kSide.along_depth);

 public:
  template <int kBatchDims>
  __forceinline__ PhaseFilterLoader(const Parameters& parameters, const Tile<kBatchDims>& at,
                                    const Walk& walk)
      : loader_(parameters, at), walk_(walk) {}

  __forceinline__ void fill(u32 stage, int part, int parts) {
    const i32 column = Own::column_of(filled_, 0);
    loader_.fill(stage, part, parts, i64{walk_.filter_column(column) - column} * Own::kBytes);
    if (part + 1 == parts) filled_ += kConfig.depth();
  }

 private:
  Loader<kConfig, false> loader_;
  const Walk& walk_;
  i32 filled_ = 0;
};

}  // namespace treadle::matmul_sm80
