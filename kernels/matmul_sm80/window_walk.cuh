// Where a convolution's windows and taps lie, for one block: see windows.h.
#pragma once

#include "matmul_sm80/tiles.cuh"
#include "matmul_sm80/windows.h"

namespace treadle::matmul_sm80 {

/// A window's first tap, or the way from there to another. Either may lead into the padding.
struct Spot {
  /// From the outermost.
  i32 at[3];
  /// Counted through all the images.
  i32 pixel;
  /// A window's image, or a tap's channel.
  i32 other;
};

/// Only the `kRank` inner axes have windows. Without `kHasTaps` a window is one pixel.
template <int kRank, bool kHasTaps>
class WindowWalk {
  static constexpr int kOutermost = 3 - kRank;

 public:
  __forceinline__ explicit WindowWalk(const Windows& windows) : windows_(windows) {}

  /// Keeps the taps of one phase, and returns their depth.
  __forceinline__ i32 enter_phase(i32 number) {
    i32 depth = windows_.channels.value;
#pragma unroll
    for (int i = 2; i >= kOutermost; --i) {
      const PhaseAxis& axis = windows_.phases[i];
      conv::TapAxis& own = windows_.taps.axes[i];
      // With the usual padding the last phase has the most taps, so it starts first.
      phase_[i] = axis.phases.value - 1 - axis.phases.remainder(number);
      number = axis.phases.divide(number);
      i32 tap = 0;
      i32 shift = phase_[i] + axis.before;
      const i32 candidates = tile::lesser(axis.period, axis.filter_taps);
#pragma unroll 1
      for (; tap < candidates && shift % axis.stride != 0; ++tap) shift -= axis.dilation;
      first_tap_[i] = tap;
      own.steps.start = shift / axis.stride;
      if (tap + (own.taps.value - 1) * axis.period >= axis.filter_taps) own.taps = axis.fewer_taps;
      depth *= tap < candidates ? own.taps.value : 0;
    }
    return depth;
  }

  [[nodiscard]] __forceinline__ Spot window(i32 number) const {
    Spot found = {};
#pragma unroll
    for (int i = 2; i >= kOutermost; --i) {
      const conv::TapAxis& axis = windows_.taps.axes[i];
      found.at[i] = axis.windows.remainder(number) * axis.steps.window + axis.steps.start;
      number = axis.windows.divide(number);
    }
    found.other = number;
    found.pixel = pixel_at(number, found.at);
    return found;
  }

  /// A column past the last gives some tap and channel.
  [[nodiscard]] __forceinline__ Spot tap(i32 column) const {
    Spot found = {.at = {}, .pixel = 0, .other = windows_.channels.remainder(column)};
    i32 number = windows_.channels.divide(column);
#pragma unroll
    for (int i = 2; kHasTaps && i >= kOutermost; --i) {
      const conv::TapAxis& axis = windows_.taps.axes[i];
      found.at[i] = axis.taps.remainder(number) * axis.steps.tap;
      number = axis.taps.divide(number);
    }
    found.pixel = pixel_at(0, found.at);
    return found;
  }

  [[nodiscard]] __forceinline__ bool is_in_image(const Spot& window, const Spot& tap) const {
    bool is_inside = true;
#pragma unroll
    for (int i = kOutermost; i < 3; ++i) {
      is_inside &= static_cast<u32>(window.at[i] + tap.at[i]) < static_cast<u32>(size(i));
    }
    return is_inside;
  }

  [[nodiscard]] __forceinline__ i32 nearest_in_image(const Spot& window, const Spot& tap,
                                                     int axis) const {
    return axis < kOutermost ? 0 : tile::clamp(window.at[axis] + tap.at[axis], 0, size(axis) - 1);
  }

  [[nodiscard]] __forceinline__ i64 pixel_offset(const Spot& window, const Spot& tap) const {
    return i64{window.pixel + tap.pixel} * windows_.pixel_bytes;
  }

  /// Where a column of this phase lies among those of the whole filter.
  [[nodiscard]] __forceinline__ i32 filter_column(i32 column) const {
    i32 number = windows_.channels.divide(column);
    i32 found = windows_.channels.remainder(column);
    i32 pitch = windows_.channels.value;
#pragma unroll
    for (int i = 2; kHasTaps && i >= kOutermost; --i) {
      const tile::Divisor& taps = windows_.taps.axes[i].taps;
      const i32 tap = first_tap_[i] + taps.remainder(number) * windows_.phases[i].period;
      found += tap * pitch;
      number = taps.divide(number);
      pitch *= windows_.phases[i].filter_taps;
    }
    return found;
  }

  /// The result's pixel for a window of this phase, or -1.
  [[nodiscard]] __forceinline__ i32 operator[](i32 number) const {
    i32 pixel = 0;
    i32 pitch = 1;
    bool exists = true;
#pragma unroll
    for (int i = 2; i >= kOutermost; --i) {
      const tile::Divisor& windows = windows_.taps.axes[i].windows;
      const i32 at = windows.remainder(number) * windows_.phases[i].stride + phase_[i];
      number = windows.divide(number);
      exists &= at < windows_.phases[i].result_size;
      pixel += exists ? at * pitch : 0;
      pitch *= windows_.phases[i].result_size;
    }
    return exists ? pixel + number * pitch : -1;
  }

 private:
  [[nodiscard]] __forceinline__ i32 size(int axis) const { return windows_.taps.axes[axis].size; }

  [[nodiscard]] __forceinline__ i32 pixel_at(i32 image, const i32* at) const {
#pragma unroll
    for (int i = kOutermost; i < 3; ++i) image = image * size(i) + at[i];
    return image;
  }

  Windows windows_;
  i32 phase_[3] = {}, first_tap_[3] = {};
};

}  // namespace treadle::matmul_sm80
