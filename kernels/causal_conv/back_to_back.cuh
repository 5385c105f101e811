// Hyena's block in one pass each way. A patch has one channel of the output, and so three of x.
#pragma once

#include "causal_conv/run.cuh"
#include "causal_conv/taps.cuh"

namespace treadle::causal_conv {

template <class Element, class Weight, Config kConfig>
class BackToBack {
 public:
  static __forceinline__ void forward(const Parameters& p) {
    struct Inputs {
      Patch<Element, kConfig, kHalo> gate;
      Patch<Element, kConfig, kReach> factors[2];
    };
    const Run<Element, kConfig> run(p, p.output);
    const Filters filters(p, run.channel());
    const auto load = [&](Place place, Inputs& inputs) {
      inputs.gate.load(p.x, part_of(place, 0), x_extent(p));
      inputs.factors[0].load(p.x, part_of(place, 1), x_extent(p));
      inputs.factors[1].load(p.x, part_of(place, 2), x_extent(p));
    };
    run.template for_each_patch<Inputs>(load, [&](Place place, const Inputs& inputs) {
      float gate[kHalo + kTokens];
      float factors[2][kReach + kTokens];
      inputs.gate.widen(0, gate);
      inputs.factors[0].widen(0, factors[0]);
      inputs.factors[1].widen(0, factors[1]);
      float z[kMixerHalo + kTokens];
#pragma unroll
      for (int i = 0; i < kMixerHalo + kTokens; ++i) {
        z[i] = filters.project(1, factors[0], i) * filters.project(2, factors[1], i);
      }
      store(p.output, place, {p.channels, p.tokens}, [&](int token) {
        return filters.project(0, gate, token) * convolve(z, filters.mixer, token, 0);
      });
    });
  }

  static __forceinline__ void backward(const Parameters& p) {
    struct Inputs {
      Patch<Element, kConfig, kHalo, kReach> gate;
      Patch<Element, kConfig, kReach, kHalo> factors[2];
      Patch<Element, kConfig, 0, kReach> dy;
    };
    const Run<Element, kConfig> run(p, p.x_gradient, 3);
    const Filters filters(p, run.channel());
    float projection_sums[3][kWidth] = {};
    float mixer_sums[kMixerWidth] = {};
    const auto load = [&](Place place, Inputs& inputs) {
      inputs.gate.load(p.x, part_of(place, 0), x_extent(p));
      inputs.factors[0].load(p.x, part_of(place, 1), x_extent(p));
      inputs.factors[1].load(p.x, part_of(place, 2), x_extent(p));
      inputs.dy.load(p.output_gradient, place, {p.channels, p.tokens});
    };
    run.template for_each_patch<Inputs>(load, [&](Place place, const Inputs& inputs) {
      // The gradient of x needs those of the projections for this many tokens.
      constexpr int kSpan = kTokens + kHalo;
      float gate[kHalo + kTokens + kReach];
      float factors[2][kReach + kSpan];
      float dy[kTokens + kReach];
      inputs.gate.widen(0, gate);
      inputs.factors[0].widen(0, factors[0]);
      inputs.factors[1].widen(0, factors[1]);
      inputs.dy.widen(0, dy);

      float projected[2][kMixerHalo + kSpan];
      float z[kMixerHalo + kSpan];
      float mixed_slopes[kSpan + kMixerHalo];
#pragma unroll
      for (int i = 0; i < kMixerHalo + kSpan; ++i) {
        projected[0][i] = filters.project(1, factors[0], i);
        projected[1][i] = filters.project(2, factors[1], i);
        z[i] = projected[0][i] * projected[1][i];
        mixed_slopes[i] = dy[i] * filters.project(0, gate, i);
      }
      float slopes[3][kSpan];
#pragma unroll
      for (int i = 0; i < kSpan; ++i) {
        const float z_slope = correlate(mixed_slopes, filters.mixer, i);
        slopes[0][i] = dy[i] * convolve(z, filters.mixer, i, 0);
        slopes[1][i] = z_slope * projected[1][kMixerHalo + i];
        slopes[2][i] = z_slope * projected[0][kMixerHalo + i];
        if (i >= kTokens) continue;
        add_to_taps(z, mixed_slopes[i], i, mixer_sums);
        add_to_taps(gate, slopes[0][i], i, projection_sums[0]);
        add_to_taps(factors[0] + kMixerHalo, slopes[1][i], i, projection_sums[1]);
        add_to_taps(factors[1] + kMixerHalo, slopes[2][i], i, projection_sums[2]);
      }
      if (!p.x_gradient.exists()) return;
#pragma unroll
      for (int part = 0; part < 3; ++part) {
        store(p.x_gradient, part_of(place, part), x_extent(p),
              [&](int token) { return correlate(slopes[part], filters.projection[part], token); });
      }
    });
    if (p.partials == nullptr) return;
#pragma unroll
    for (int i = 0; i < 3 * kWidth; ++i) {
      run.leave_sum(i, 0, projection_sums[i / kWidth][i % kWidth]);
    }
#pragma unroll
    for (int i = 0; i <= kMixerWidth; ++i) {
      run.leave_sum(3 * kWidth + i, 0, mixer_sums[tile::lesser(i, kMixerHalo)]);
    }
  }

 private:
  static constexpr int kTokens = kConfig.tokens;
  static constexpr int kWidth = kConfig.width;
  static constexpr int kMixerWidth = kConfig.mixer_width;
  static constexpr int kHalo = kWidth - 1;
  static constexpr int kMixerHalo = kMixerWidth - 1;
  static constexpr int kReach = kHalo + kMixerHalo;
  static_assert(kConfig.channels == 1);

  struct Filters {
    float projection[3][kWidth];
    /// The skip is part of the last tap, and has its gradient.
    float mixer[kMixerWidth];

    __forceinline__ Filters(const Parameters& p, int channel) {
#pragma unroll
      for (int part = 0; part < 3; ++part) {
        load_taps<Weight>(p.weight, 3 * channel + part, 0, {3 * p.channels, kWidth},
                          projection[part]);
      }
#pragma unroll
      for (int tap = 0; tap < kMixerWidth; ++tap) mixer[tap] = read(p.mixer, 0, channel, tap);
      mixer[kMixerHalo] += read_bias(p, channel);
    }

    __forceinline__ float project(int part, const float* x, int token) const {
      return convolve(x, projection[part], token, 0);
    }
  };

  static constexpr Place part_of(Place place, int part) {
    return {place.batch, 3 * place.channel + part, place.token};
  }
  static __forceinline__ Extent x_extent(const Parameters& p) { return {3 * p.channels, p.tokens}; }

  template <class ValueOf>
  static __forceinline__ void store(const View& view, Place place, Extent extent,
                                    const ValueOf& value_of) {
    Patch<Element, kConfig> patch;
    patch.fill([&](int /*channel*/, float* values) {
#pragma unroll
      for (int token = 0; token < kTokens; ++token) values[token] = value_of(token);
    });
    patch.store(view, place, extent);
  }
};

}  // namespace treadle::causal_conv
