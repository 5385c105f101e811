// Depthwise convolution and its gradients. A thread has a few channels of a patch of windows, and
// their filters, in registers. It reads each pixel under the patch once, and neighbouring patches
// meet in L1. The window's geometry is compiled in, so every product has its registers.
#pragma once

#include "conv/depthwise_order.h"
#include "pointwise/unit.cuh"
#include "tile/ptx/copy.cuh"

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
  using Pack = pointwise::Pack<Stored, kWidth>;

  __forceinline__ Neighbourhood(const Planes& planes, i32 image, i32 row, i32 column, i32 channel)
      : planes_(planes),
        row_(row),
        column_(column),
        origin_(static_cast<const char*>(planes.data) + image * planes.image_bytes +
                row * planes.row_bytes + column * planes.column_bytes + channel * sizeof(Stored)) {}

  /// Zeros outside the image.
  [[nodiscard]] __forceinline__ Pack read(i32 down, i32 across) const {
    const char* const from = address(down, across);
    Pack pack = {};
    if (is_below(row_ + down, planes_.rows) && is_below(column_ + across, planes_.columns)) {
      pack = *reinterpret_cast<const Pack*>(from);
    }
    return pack;
  }

  /// Brings a rectangle into L2. The threads that have 64 bytes of a pixel share the work.
  template <int kRows, int kColumns>
  __forceinline__ void prefetch(tile::u32 channel) const {
    constexpr int kSharers = 64 / sizeof(Pack);
#pragma unroll
    for (int first = 0; first < kRows * kColumns; first += kSharers) {
      const tile::u32 own = first + channel / kWidth % kSharers;
      if (own < kRows * kColumns) tile::prefetch(address(own / kColumns, own % kColumns));
    }
  }

 private:
  [[nodiscard]] __forceinline__ const char* address(i32 down, i32 across) const {
    return origin_ + down * planes_.row_bytes + across * planes_.column_bytes;
  }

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

  /// A line is a row of patches.
  static __forceinline__ Patch at(const DepthwiseParameters& p, i32 line, i32 across, i32 unit) {
    return {p.patches_down.divide(line), p.patches_down.remainder(line) * kDown.size,
            across * kAcross.size, unit * kWidth};
  }
  static __forceinline__ Patch at(const DepthwiseParameters& p, i32 number, i32 unit) {
    return at(p, p.patches_across.divide(number), p.patches_across.remainder(number), unit);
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

  /// Around the first window's origin.
  template <class Stored>
  [[nodiscard]] __forceinline__ auto pixels_of(const Planes& source) const {
    return Neighbourhood<Stored, kWidth>(
        source, image, row * kDown.steps.window / kDown.steps.divisor,
        column * kAcross.steps.window / kAcross.steps.divisor, channel);
  }

  template <class Gradient>
  [[nodiscard]] __forceinline__ auto windows_of(const Planes& gradient) const {
    return Neighbourhood<Gradient, kWidth>(gradient, image, row, column, channel);
  }

  /// Of the pixels, those that this patch adds to the ones before it.
  template <class Stored>
  __forceinline__ void prefetch(const Planes& source) const {
    pixels_of<Stored>(source)
        .template prefetch<kDown.size * kDown.steps.window / kDown.steps.divisor,
                           kAcross.size * kAcross.steps.window / kAcross.steps.divisor>(channel);
  }

  /// Calls `use(i, j, tap, values)` for each tap of each window (i, j).
  template <class Stored, class Use>
  __forceinline__ void for_each_tap(const Planes& source, const Use& use) const {
    // NVRTC 13.0 leaves these empty if they are static.
    constexpr Reach<kDown> kRows;
    constexpr Reach<kAcross> kColumns;
    const auto pixels = pixels_of<Stored>(source);
#pragma unroll
    for (int y = 0; y < kRows.count; ++y) {
      float values[kColumns.count][kWidth];
#pragma unroll
      for (int x = 0; x < kColumns.count; ++x) {
        const auto pack = pixels.read(kRows.pixels[y], kColumns.pixels[x]);
#pragma unroll
        for (int k = 0; k < kWidth; ++k) values[x][k] = pack.value(k);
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
__forceinline__ void convolve(const OrderedParameters& p) {
  using Own = Patch<kConfig>;
  constexpr int kWidth = kConfig.width;
  constexpr int kTaps = kConfig.down.taps * kConfig.across.taps;
  const i32 thread = tile::block_index() * kThreads + tile::thread_index();
  const i32 run = p.run.divide(thread);
  const i32 strip = p.patches_across.divide(run);
  const i32 line = p.runs.divide(strip);
  const i32 across = p.patches_across.remainder(run);
  const i32 own_unit = p.runs.remainder(strip) * p.run.value + p.run.remainder(thread);
  if (line < p.prefetching_lines) {
    Own::at(p, line + p.lead, across, own_unit).template prefetch<Stored>(p.source);
  }
  tile::wait_for_previous_grid();
  tile::allow_next_grid();
  if (p.units.divide(thread) >= p.patches) return;
  const Own patch = Own::at(p, line, across, own_unit);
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
  const auto windows = patch.template windows_of<Gradient>(p.gradient);
  pointwise::Pack<Gradient, kConfig.width> gradient[kConfig.down.size][kConfig.across.size];
#pragma unroll
  for (int i = 0; i < kConfig.down.size; ++i) {
#pragma unroll
    for (int j = 0; j < kConfig.across.size; ++j) gradient[i][j] = windows.read(i, j);
  }
  patch.template for_each_tap<Stored>(p.source, [&](int i, int j, int tap, const float* values) {
#pragma unroll
    for (int k = 0; k < kConfig.width; ++k) {
      sums[tap][k] = tile::multiply_add(values[k], gradient[i][j].value(k), sums[tap][k]);
    }
  });
}

/// Each slot leaves its own sums, which a later kernel adds in a fixed order.
template <DepthwiseConfig kConfig, class Stored, class Gradient>
__forceinline__ void sum_filter_gradient(const OrderedParameters& p) {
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
    if (p.lead > 0 && number < p.patches - p.slots) {
      const Own next = Own::at(p, number + p.slots, unit);
      next.template prefetch<Stored>(p.source);
      next.template windows_of<Gradient>(p.gradient)
          .template prefetch<kConfig.down.size, kConfig.across.size>(next.channel);
    }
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
