// Filters of any width, kMostTaps taps at a time. A patch has one channel. The backward pass is
// three kernels: the slopes go to the workspace, and each gradient is made from them.
#pragma once

#include "causal_conv/run.cuh"
#include "causal_conv/taps.cuh"

namespace treadle::causal_conv {

template <class Element, class Weight, Config kConfig>
class Wide {
 public:
  static __forceinline__ void forward(const Parameters& p) {
    for_each_place(Run<Element, kConfig>(p, p.output), [&](Place place) {
      Patch<Element, kConfig> y;
      y.fill([&](int /*channel*/, float(&values)[kTokens]) {
        sum_taps(p, place, values);
#pragma unroll
        for (float& value : values) value = activate(kConfig.silu, value);
      });
      y.store(p.output, place, extent_of(p));
    });
  }

  static __forceinline__ void slopes(const Parameters& p) {
    for_each_place(Run<Element, kConfig>(p, p.slopes), [&](Place place) {
      float z[kTokens] = {};
      if (kConfig.silu) sum_taps(p, place, z);
      const u32 live = live_tokens(p, place);
      Patch<float, kConfig> slopes;
      slopes.fill([&](int /*channel*/, float(&values)[kTokens]) {
        read_patch<Element, 0, 0>(p, p.output_gradient, place, values);
#pragma unroll
        for (int i = 0; i < kTokens; ++i) {
          values[i] = (live >> i & 1) != 0 ? slope_at(kConfig.silu, z[i], values[i]) : 0;
        }
      });
      slopes.store(p.slopes, place, extent_of(p));
    });
  }

  static __forceinline__ void x_gradient(const Parameters& p) {
    for_each_place(Run<Element, kConfig>(p, p.x_gradient), [&](Place place) {
      float sums[kTokens] = {};
      u32 linked = ~0U;
#pragma unroll 1
      for (int lag = 0; lag < p.width && place.token + lag < p.tokens; lag += kMostTaps) {
        float taps[kMostTaps];
        float slopes[kTokens + kHalo];
        read_taps(p, place, lag, taps);
        read_patch<float, 0, kHalo>(p, p.slopes, place.moved(lag), slopes);
        const u32 starts = marks(p, place.moved(lag + 1)).starts;
#pragma unroll
        for (int i = 0; i < kMostTaps; ++i) {
          if (lag + i >= p.width) break;
#pragma unroll
          for (int token = 0; token < kTokens; ++token) {
            if ((linked >> token & 1) == 0) continue;
            sums[token] = multiply_add(taps[kHalo - i], slopes[token + i], sums[token]);
          }
          linked &= ~(starts >> i);
        }
      }
      Patch<Element, kConfig> dx;
      dx.fill([&](int /*channel*/, float* values) {
#pragma unroll
        for (int token = 0; token < kTokens; ++token) values[token] = sums[token];
      });
      dx.store(p.x_gradient, place, extent_of(p));
    });
  }

  static __forceinline__ void weight_gradient(const Parameters& p) {
    const Run<Element, kConfig> run(p, p.slopes);
#pragma unroll 1
    for (int lag = 0; lag < p.width; lag += kMostTaps) {
      float tap_sums[kMostTaps] = {};
      float bias_sum = 0;
      for_each_place(run, [&](Place place) {
        float x[kHalo + kTokens];
        float slopes[kTokens];
        read_patch<Element, kHalo, 0>(p, p.x, place.moved(-lag), x);
        read_patch<float, 0, 0>(p, p.slopes, place, slopes);
        u32 linked = live_tokens(p, place);
        for (int nearer = 0; kConfig.marked && nearer < lag; nearer += kMostTaps) {
          linked = links_at(p, place, nearer, linked).rest();
        }
        const auto links = links_at(p, place, lag, linked);
#pragma unroll
        for (int token = 0; token < kTokens; ++token) {
          add_to_taps(x, slopes[token], token, tap_sums, links);
          bias_sum += slopes[token];
        }
      });
#pragma unroll
      for (int i = 0; i < kMostTaps; ++i) {
        if (lag + i < p.width) run.leave_sum(p.width - 1 - lag - i, 0, tap_sums[kHalo - i]);
      }
      if (lag == 0) run.leave_sum(p.width, 0, bias_sum);
    }
  }

 private:
  static constexpr int kTokens = kConfig.tokens;
  static constexpr int kHalo = kMostTaps - 1;
  static_assert(kConfig.channels == 1 && kConfig.patches == 1);

  static __forceinline__ Extent extent_of(const Parameters& p) { return {p.channels, p.tokens}; }

  template <class Body>
  static __forceinline__ void for_each_place(const Run<Element, kConfig>& run, const Body& body) {
    run.template for_each_patch<bool>([](Place, bool&) {},
                                      [&](Place place, bool&) { body(place); });
  }

  template <class Stored, int kBefore, int kAfter>
  static __forceinline__ void read_patch(const Parameters& p, const View& view, Place place,
                                         float (&values)[kBefore + kTokens + kAfter]) {
    Patch<Stored, kConfig, kBefore, kAfter> patch;
    patch.load(view, place, extent_of(p));
    patch.widen(0, values);
  }

  /// The last of them has the lag `lag`.
  static __forceinline__ void read_taps(const Parameters& p, Place place, int lag,
                                        float (&taps)[kMostTaps]) {
    load_taps<Weight>(p.weight, place.channel, p.width - kMostTaps - lag, {p.channels, p.width},
                      taps);
  }

  static __forceinline__ Marks marks(const Parameters& p, Place place) {
    return kConfig.marked ? marks_at(p, place) : Marks{};
  }
  static __forceinline__ u32 live_tokens(const Parameters& p, Place place) {
    return ~marks(p, place).skipped;
  }
  static __forceinline__ auto links_at(const Parameters& p, Place place, int lag, u32 linked) {
    return Links<kMostTaps, kConfig.marked>(marks(p, place.moved(-lag - kHalo)), linked);
  }

  static __forceinline__ void sum_taps(const Parameters& p, Place place, float (&sums)[kTokens]) {
    u32 linked = live_tokens(p, place);
    const float bias = read_bias(p, place.channel);
#pragma unroll
    for (int token = 0; token < kTokens; ++token) sums[token] = linked >> token & 1 ? bias : 0;
#pragma unroll 1
    for (int lag = 0; lag < p.width && lag < place.token + kTokens; lag += kMostTaps) {
      float taps[kMostTaps];
      float x[kHalo + kTokens];
      read_taps(p, place, lag, taps);
      read_patch<Element, kHalo, 0>(p, p.x, place.moved(-lag), x);
      const auto links = links_at(p, place, lag, linked);
#pragma unroll
      for (int i = 0; i < kMostTaps; ++i) {
        if (lag + i >= p.width) break;
#pragma unroll
        for (int token = 0; token < kTokens; ++token) {
          if (!links.has(token, i)) continue;
          sums[token] = multiply_add(taps[kHalo - i], x[token + kHalo - i], sums[token]);
        }
      }
      linked = links.rest();
    }
  }
};

}  // namespace treadle::causal_conv
