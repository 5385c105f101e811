// Which pixel each tap of a window reads. Transposed, it says which window reads a pixel by a tap.
#pragma once

#include "tile/scalars.h"

namespace treadle::conv {

using tile::i32;
using tile::i64;

inline constexpr int kThreads = 128;

/// Tap t of window w reads `(w * window + t * tap + start) / divisor`, if that divides.
struct Steps {
  i32 window, tap, start, divisor;
};

struct TapAxis {
  tile::Divisor windows, taps;
  Steps steps;
  tile::Divisor divisor;
  /// Of the image that is read.
  i32 size;

  /// -1 if the tap reads nothing.
  [[nodiscard]] i32 source(i32 window, i32 tap) const {
    const i32 place = window * steps.window + tap * steps.tap + steps.start;
    const i32 at = divisor.divide(place);
    return place >= 0 && at * divisor.value == place && at < size ? at : -1;
  }
};

struct Pixel {
  i32 image;
  /// From the outermost.
  i32 at[3];

  [[nodiscard]] bool exists() const { return (at[0] | at[1] | at[2]) >= 0; }
};

/// Windows and taps count in row-major order.
struct Taps {
  TapAxis axes[3];
  i32 count;

  [[nodiscard]] Pixel window(i32 number) const {
    Pixel found = {};
#pragma unroll
    for (int i = 2; i >= 0; --i) {
      found.at[i] = axes[i].windows.remainder(number);
      number = axes[i].windows.divide(number);
    }
    found.image = number;
    return found;
  }

  [[nodiscard]] Pixel source(Pixel window, i32 tap) const {
#pragma unroll
    for (int i = 2; i >= 0; --i) {
      window.at[i] = axes[i].source(window.at[i], axes[i].taps.remainder(tap));
      tap = axes[i].taps.divide(tap);
    }
    return window;
  }
};

struct Image {
  void* data;
  i64 image_stride, channel_stride, strides[3];

  [[nodiscard]] i64 offset(const Pixel& pixel, i32 channel) const {
    return pixel.image * image_stride + channel * channel_stride + pixel.at[0] * strides[0] +
           pixel.at[1] * strides[1] + pixel.at[2] * strides[2];
  }
};

}  // namespace treadle::conv
