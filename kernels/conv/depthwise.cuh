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

template <DepthwiseConfig kConfig>
struct Patch {
  static constexpr PatchAxis kDown = kConfig.down, kAcross = kConfig.across;
  static constexpr int kWidth = kConfig.width;
  using Windows = float[kDown.size][kAcross.size][kWidth];
  using Filter = pointwise::Pack<float, kWidth>;

  /// Of the first window.
  i32 image, row, column, channel;

  __forceinline__ Patch(const DepthwiseParameters& p, i32 number, i32 unit)
      : image(p.patches_down.divide(p.patches_across.divide(number))),
        row(p.patches_down.remainder(p.patches_across.divide(number)) * kDown.size),
        column(p.patches_across.remainder(number) * kAcross.size),
        channel(unit * kWidth) {}

  [[nodiscard]] __forceinline__ bool has(const DepthwiseParameters& p, int i, int j) const {
    return row + i < p.rows && column + j < p.columns;
  }

  /// Zeros outside the image.
  template <class Stored>
  __forceinline__ void read(const Planes& from, i32 y, i32 x, float (&values)[kWidth]) const {
    using Pack = pointwise::Pack<Stored, kWidth>;
    Pack pack = {};
    if (static_cast<tile::u32>(y) < static_cast<tile::u32>(from.rows) &&
        static_cast<tile::u32>(x) < static_cast<tile::u32>(from.columns)) {
      pack = Pack::at(static_cast<Stored*>(from.data) + image * from.image_stride + channel,
                      y * from.row_stride + x * from.column_stride);
    }
#pragma unroll
    for (int k = 0; k < kWidth; ++k) values[k] = pack.value(k);
  }

  /// Calls `use(i, j, tap, values)` for each tap of each window (i, j).
  template <class Stored, class Use>
  __forceinline__ void for_each_tap(const Planes& source, const Use& use) const {
    constexpr Reach<kDown> kRows;
    constexpr Reach<kAcross> kColumns;
    const i32 top = row * kDown.steps.window / kDown.steps.divisor;
    const i32 left = column * kAcross.steps.window / kAcross.steps.divisor;
#pragma unroll
    for (int y = 0; y < kRows.count; ++y) {
      float values[kColumns.count][kWidth];
#pragma unroll
      for (int x = 0; x < kColumns.count; ++x) {
        read<Stored>(source, top + kRows.pixels[y], left + kColumns.pixels[x], values[x]);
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
  const Own patch(p, p.units.divide(thread), p.units.remainder(thread));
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
    const Own patch(p, number, unit);
    typename Own::Windows gradient;
#pragma unroll
    for (int i = 0; i < kConfig.down.size; ++i) {
#pragma unroll
      for (int j = 0; j < kConfig.across.size; ++j) {
        patch.template read<Gradient>(p.gradient, patch.row + i, patch.column + j, gradient[i][j]);
      }
    }
    patch.template for_each_tap<Stored>(p.source, [&](int i, int j, int tap, const float* values) {
#pragma unroll
      for (int k = 0; k < kWidth; ++k) {
        // The pixel of a window that does not exist may be NaN.
        const float value = patch.has(p, i, j) ? values[k] : 0;
        sums[tap][k] = tile::multiply_add(value, gradient[i][j][k], sums[tap][k]);
      }
    });
  }
#pragma unroll
  for (int tap = 0; tap < kTaps; ++tap) {
    Own::Filter::at(p.filter, ((i64{slot} * kTaps + tap) * p.units.value + unit) * kWidth) =
        Own::Filter::of(sums[tap]);
  }
}

}  // namespace treadle::conv
