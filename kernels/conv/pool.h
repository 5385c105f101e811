// Pooling and its gradient for some channels of one pixel of the result, on the host or the device.
// A gradient gathers from the windows that read its pixel, so it is deterministic.
//
// `Lanes` has `kWidth` of `Value`, and loads and stores those or integers.
#pragma once

#include "conv/taps.h"

namespace treadle::conv {

enum class PoolWork : int { kMax, kIndices, kAverage, kMaxGradient, kAverageGradient };

struct PoolParameters {
  /// The second is transposed, and divides by the strides.
  Taps windows, readers;
  tile::Divisor dilations[3];
  /// The source is X, or the gradient at the windows. Indices that are read are channels-last.
  Image source, indices, result;
  /// Of the result.
  i32 pixels, channels;
  bool counts_padding;

  /// What a window's sum is divided by.
  [[nodiscard]] i32 divisor_of(const Pixel& window) const {
    if (counts_padding) return windows.count;
    i32 count = 1;
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      i32 inside = 0;
      for (i32 tap = 0; tap < windows.axes[i].taps.value; ++tap) {
        inside += windows.axes[i].source(window.at[i], tap) >= 0 ? 1 : 0;
      }
      count *= inside;
    }
    return tile::greater(count, 1);
  }

  /// Calls `use(window, tap)` for each window that reads `pixel`. Trying every tap instead would
  /// cost each pixel as much as a whole window.
  template <int kAxis = 0, class Use>
  void for_each_reader(Pixel pixel, const Use& use, i32 outer_tap = 0) const {
    if constexpr (kAxis == 3) {
      use(pixel, outer_tap);
    } else {
      const TapAxis& axis = windows.axes[kAxis];
      const tile::Divisor& stride = readers.axes[kAxis].divisor;
      const i32 place = pixel.at[kAxis] - axis.steps.start;
      const i32 beyond = place - (axis.taps.value - 1) * axis.steps.tap;
      const i32 last = tile::lesser(stride.divide(place), axis.windows.value - 1);
      for (i32 window = beyond > 0 ? stride.divide(beyond - 1) + 1 : 0; window <= last; ++window) {
        const i32 inside = place - window * stride.value;
        if (dilations[kAxis].remainder(inside) != 0) continue;
        pixel.at[kAxis] = window;
        for_each_reader<kAxis + 1>(pixel, use,
                                   outer_tap * axis.taps.value + dilations[kAxis].divide(inside));
      }
    }
  }
};

template <class Lanes>
inline void pool_pixel(const PoolParameters& p, PoolWork work, i32 number, i32 channel,
                       const Lanes& lanes) {
  using Value = typename Lanes::Value;
  const bool finds_max = work == PoolWork::kMax || work == PoolWork::kIndices;
  const bool is_forward = finds_max || work == PoolWork::kAverage;
  const Pixel own = (is_forward ? p.windows : p.readers).window(number);
  Value totals[Lanes::kWidth] = {};
  i32 places[Lanes::kWidth];
#pragma unroll
  for (int k = 0; k < Lanes::kWidth; ++k) {
    if (finds_max) totals[k] = Lanes::lowest();
    places[k] = -1;
  }
  const auto take = [&](const Pixel& from, i32 tap) {
    Value values[Lanes::kWidth] = {};
    lanes.load(p.source, p.source.offset(from, channel), values);
    if (work == PoolWork::kMaxGradient)
      lanes.load(p.indices, p.indices.offset(from, channel), places);
    const Value share =
        work == PoolWork::kAverageGradient ? Value{1} / static_cast<Value>(p.divisor_of(from)) : 1;
#pragma unroll
    for (int k = 0; k < Lanes::kWidth; ++k) {
      if (!finds_max) {
        totals[k] += work != PoolWork::kMaxGradient || places[k] == tap ? values[k] * share : 0;
      } else if (places[k] < 0 || (!(values[k] <= totals[k]) && totals[k] >= Lanes::lowest())) {
        // The first NaN stays.
        totals[k] = values[k];
        places[k] = tap;
      }
    }
  };
  if (is_forward) {
    for (i32 tap = 0; tap < p.windows.count; ++tap) {
      const Pixel from = p.windows.source(own, tap);
      if (from.exists()) take(from, tap);
    }
  } else {
    p.for_each_reader(own, take);
  }
  const i64 offset = p.result.offset(own, channel);
  if (work == PoolWork::kIndices) return lanes.store(p.result, offset, places);
  if (work == PoolWork::kAverage) {
    const auto count = static_cast<Value>(p.divisor_of(own));
#pragma unroll
    for (Value& total : totals) total /= count;
  }
  lanes.store(p.result, offset, totals);
}

}  // namespace treadle::conv
