// Depthwise convolution and its gradients. A thread has a few channels of a patch of windows, and
// their filters, in registers. It reads each pixel under the patch once, and neighbouring patches
// meet in L1. The window's geometry is compiled in, so every product has its registers.
#pragma once

#include "conv/parameters.h"
#include "pointwise/unit.cuh"

namespace treadle::conv {

/// The pixels that a patch reads along an axis, counted from its first window's origin.
template <PatchAxis kAxis>
struct Reach {
  int count = 0;
  int pixels[kAxis.size * kAxis.taps] = {};
  /// Which of them each window reads by each tap, or -1.
  int reads[kAxis.size][kAxis.taps] = {};

  constexpr Reach() {
    for (int window = 0; window < kAxis.size; ++window) {
      for (int tap = 0; tap < kAxis.taps; ++tap) {
        const int place = window * kAxis.steps.window + tap * kAxis.steps.tap + kAxis.steps.start;
        int& index = reads[window][tap] = -1;
        if (place % kAxis.steps.divisor != 0) continue;
        for (index = 0; index < count && pixels[index] != place / kAxis.steps.divisor;) ++index;
        if (index == count) pixels[count++] = place / kAxis.steps.divisor;
      }
    }
  }
};

/// Some channels of the pixels near one, which need not lie in the image.
template <class Stored, int kWidth>
class Neighbourhood {
 public:
  __forceinline__ Neighbourhood(const Planes& planes, i32 image, i32 row, i32 column, i32 channel)
      : planes_(planes),
        row_(row),
        column_(column),
        origin_(static_cast<const char*>(planes.data) + image * planes.image_bytes +
                row * planes.row_bytes + column * planes.column_bytes + channel * sizeof(Stored)) {}

  /// Zeros outside the image.
  __forceinline__ void read(i32 down, i32 across, float (&values)[kWidth]) const {
    const char* const address = origin_ + down * planes_.row_bytes + across * planes_.column_bytes;
    Pack pack = {};
    if (is_below(row_ + down, planes_.rows) && is_below(column_ + across, planes_.columns)) {
      pack = *reinterpret_cast<const Pack*>(address);
    }
#pragma unroll
    for (int k = 0; k < kWidth; ++k) values[k] = pack.value(k);
  }

 private:
  using Pack = pointwise::Pack<Stored, kWidth>;

  static __forceinline__ bool is_below(tile::u32 place, tile::u32 size) { return place < size; }

  const Planes& planes_;
  i32 row_, column_;
  const char* origin_;
};

template <DepthwiseConfig kConfig>
struct Patch {
  static constexpr PatchAxis kDown = kConfig.down, kAcross = kConfig.across;
  static constexpr int kWidth = kConfig.width;
  using Windows = float[kDown.size][kAcross.size][kWidth];
  using Filter = pointwise::Pack<float, kWidth>;

  /// Of the first window.
  i32 image, row, column, channel;

  static __forceinline__ Patch at(const DepthwiseParameters& p, i32 number, i32 unit) {
    const i32 line = p.patches_across.divide(number);
    return {p.patches_down.divide(line), p.patches_down.remainder(line) * kDown.size,
            p.patches_across.remainder(number) * kAcross.size, unit * kWidth};
  }

  /// As a patch of its own. The steps must have no divisor.
  [[nodiscard]] __forceinline__ auto window(int i, int j) const {
    constexpr DepthwiseConfig kOne = {
        {1, kDown.taps, kDown.steps}, {1, kAcross.taps, kAcross.steps}, kWidth};
    return Patch<kOne>{image, row + i, column + j, channel};
  }

  [[nodiscard]] __forceinline__ bool has(const DepthwiseParameters& p, int i, int j) const {
    return (i == 0 || row + i < p.rows) && (j == 0 || column + j < p.columns);
  }

  /// Calls `use(i, j, tap, values)` for each tap of each window (i, j).
  template <class Stored, class Use>
  __forceinline__ void for_each_tap(const Planes& source, const Use& use) const {
    // NVRTC 13.0 leaves these empty if they are static.
    constexpr Reach<kDown> kRows;
    constexpr Reach<kAcross> kColumns;
    const i32 top = row * kDown.steps.window / kDown.steps.divisor;
    const i32 left = column * kAcross.steps.window / kAcross.steps.divisor;
    const Neighbourhood<Stored, kWidth> pixels(source, image, top, left, channel);
#pragma unroll
    for (int y = 0; y < kRows.count; ++y) {
      float values[kColumns.count][kWidth];
#pragma unroll
      for (int x = 0; x < kColumns.count; ++x) {
        pixels.read(kRows.pixels[y], kColumns.pixels[x], values[x]);
      }
#pragma unroll
      for (int down = 0; down < kDown.size * kDown.taps; ++down) {
        if (kRows.reads[down / kDown.taps][down % kDown.taps] != y) continue;
#pragma unroll
        for (int across = 0; across < kAcross.size * kAcross.taps; ++across) {
          const int x = kColumns.reads[across / kAcross.taps][across % kAcross.taps];
          if (x < 0) continue;
          use(down / kDown.taps, across / kAcross.taps,
              down % kDown.taps * kAcross.taps + across % kAcross.taps, values[x]);
        }
      }
    }
  }
};

/// The forward pass and the data gradient.
template <DepthwiseConfig kConfig, class Stored, class Program>
__forceinline__ void convolve(const DepthwiseParameters& p) {
  using Own = Patch<kConfig>;
  constexpr int kWidth = kConfig.width;
  constexpr int kTaps = kConfig.down.taps * kConfig.across.taps;
  const i32 thread = tile::block_index() * kThreads + tile::thread_index();
  tile::wait_for_previous_grid();
  tile::allow_next_grid();
  if (p.units.divide(thread) >= p.patches) return;
  const Own patch = Own::at(p, p.units.divide(thread), p.units.remainder(thread));
  typename Own::Filter filter[kTaps];
#pragma unroll
  for (int tap = 0; tap < kTaps; ++tap) {
    filter[tap] = Own::Filter::at(p.filter, tap * p.units.value * kWidth + patch.channel);
  }
  typename Own::Windows sums = {};
  patch.template for_each_tap<Stored>(p.source, [&](int i, int j, int tap, const float* values) {
#pragma unroll
    for (int k = 0; k < kWidth; ++k) {
      sums[i][j][k] = tile::multiply_add(values[k], filter[tap].value(k), sums[i][j][k]);
    }
  });
#pragma unroll
  for (int i = 0; i < kConfig.down.size; ++i) {
#pragma unroll
    for (int j = 0; j < kConfig.across.size; ++j) {
      if (!patch.has(p, i, j)) continue;
      const pointwise::Position<Program::kConfig> place = {
          0, {patch.channel, patch.column + j, patch.row + i, patch.image}};
      pointwise::Unit<Program, kWidth> unit;
      unit.load({}, p.operands, place);
      unit.apply([&](auto /*slot*/, int k) { return sums[i][j][k]; }).store({}, p.operands, place);
    }
  }
}

/// Adds a patch's terms of the weight gradient. A window that does not exist has a gradient of 0.
template <class Stored, class Gradient, DepthwiseConfig kConfig>
__forceinline__ void add_terms(const DepthwiseParameters& p, const Patch<kConfig>& patch,
                               float (*sums)[kConfig.width]) {
  const Neighbourhood<Gradient, kConfig.width> windows(p.gradient, patch.image, patch.row,
                                                       patch.column, patch.channel);
  typename Patch<kConfig>::Windows gradient;
#pragma unroll
  for (int i = 0; i < kConfig.down.size; ++i) {
#pragma unroll
    for (int j = 0; j < kConfig.across.size; ++j) windows.read(i, j, gradient[i][j]);
  }
  patch.template for_each_tap<Stored>(p.source, [&](int i, int j, int tap, const float* values) {
#pragma unroll
    for (int k = 0; k < kConfig.width; ++k) {
      sums[tap][k] = tile::multiply_add(values[k], gradient[i][j][k], sums[tap][k]);
    }
  });
}

/// Each slot leaves its own sums, which a later kernel adds in a fixed order.
template <DepthwiseConfig kConfig, class Stored, class Gradient>
__forceinline__ void sum_filter_gradient(const DepthwiseParameters& p) {
  using Own = Patch<kConfig>;
  constexpr int kWidth = kConfig.width;
  constexpr int kTaps = kConfig.down.taps * kConfig.across.taps;
  const i32 thread = tile::block_index() * kThreads + tile::thread_index();
  const i32 slot = p.units.divide(thread);
  const i32 unit = p.units.remainder(thread);
  tile::wait_for_previous_grid();
  tile::allow_next_grid();
  if (slot >= p.slots) return;
  float sums[kTaps][kWidth] = {};
#pragma unroll 1
  for (i32 number = slot; number < p.patches; number += p.slots) {
    add_terms<Stored, Gradient>(p, Own::at(p, number, unit), sums);
  }

  // A window that does not exist spoils a sum if its pixel is not finite. Leaving those windows
  // out above would take half again as many instructions, so a thread with a NaN starts over.
  bool has_nan = false;
#pragma unroll
  for (int i = 0; i < kTaps * kWidth; ++i) {
    has_nan |= sums[i / kWidth][i % kWidth] != sums[i / kWidth][i % kWidth];
  }
  if (has_nan) {
#pragma unroll
    for (int i = 0; i < kTaps * kWidth; ++i) sums[i / kWidth][i % kWidth] = 0;
#pragma unroll 1
    for (i32 number = slot; number < p.patches; number += p.slots) {
      const Own patch = Own::at(p, number, unit);
#pragma unroll 1
      for (int window = 0; window < kConfig.down.size * kConfig.across.size; ++window) {
        const int i = window / kConfig.across.size, j = window % kConfig.across.size;
        if (patch.has(p, i, j)) add_terms<Stored, Gradient>(p, patch.window(i, j), sums);
      }
    }
  }
#pragma unroll
  for (int tap = 0; tap < kTaps; ++tap) {
    Own::Filter::at(p.filter, ((i64{slot} * kTaps + tap) * p.units.value + unit) * kWidth) =
        Own::Filter::of(sums[tap]);
  }
}

}  // namespace treadle::conv
