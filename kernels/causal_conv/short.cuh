// Filters of up to kMostTaps taps, in one pass each way, with no shared memory and no barrier.
// Every history is 0 here; states.cuh redoes the few tokens that see a state.
#pragma once

#include "causal_conv/run.cuh"
#include "causal_conv/taps.cuh"

namespace treadle::causal_conv {

template <class Element, class Weight, class Bias, Config kConfig>
class Short {
 public:
  static __forceinline__ void forward(const Parameters& p) {
    struct Inputs {
      Patch<Element, kConfig, kHalo> x;
      Marks marks = {};
    };
    const Run<Element, kConfig> run(p, p.output);
    const Filters filters(p, run.channel());
    const Extent extent = {p.channels, p.tokens};
    const auto load = [&](Place place, Inputs& inputs) {
      inputs.x.load(p.x, place, extent);
      if (kConfig.marked) inputs.marks = marks_at(p, place.moved(-kHalo));
    };
    run.template for_each_patch<Inputs>(load, [&](Place place, const Inputs& inputs) {
      const Links<kWidth, kConfig.marked> links(inputs.marks);
      Patch<Element, kConfig> y;
      y.fill([&](int channel, float* values) {
        float x[kHalo + kTokens];
        inputs.x.widen(channel, x);
#pragma unroll
        for (int token = 0; token < kTokens; ++token) {
          const float bias = links.has(token, 0) ? filters.bias[channel] : 0;
          values[token] =
              activate(kConfig.silu, convolve(x, filters.taps[channel], token, bias, links));
        }
      });
      y.store(p.output, place, extent);
    });
  }

  /// Reads x and the output's gradient once, and recomputes what went into the activation.
  static __forceinline__ void backward(const Parameters& p) {
    struct Inputs {
      Patch<Element, kConfig, kHalo, kHalo> x;
      Patch<Element, kConfig, 0, kHalo> dy;
      Marks marks = {};
    };
    const Run<Element, kConfig> run(p, p.x_gradient);
    const Filters filters(p, run.channel());
    const Extent extent = {p.channels, p.tokens};
    float tap_sums[kChannels][kWidth] = {};
    float bias_sums[kChannels] = {};
    const auto load = [&](Place place, Inputs& inputs) {
      inputs.x.load(p.x, place, extent);
      inputs.dy.load(p.output_gradient, place, extent);
      if (kConfig.marked) inputs.marks = marks_at(p, place.moved(-kHalo));
    };
    run.template for_each_patch<Inputs>(load, [&](Place place, const Inputs& inputs) {
      const Links<kWidth, kConfig.marked> links(inputs.marks);
      Patch<Element, kConfig> dx;
      dx.fill([&](int channel, float* values) {
        const auto& taps = filters.taps[channel];
        float x[kHalo + kTokens + kHalo];
        float slopes[kTokens + kHalo];
        inputs.x.widen(channel, x);
        inputs.dy.widen(channel, slopes);
#pragma unroll
        for (int token = 0; token < kTokens + kHalo; ++token) {
          const float z = convolve(x, taps, token, filters.bias[channel], links);
          slopes[token] = slope_at(kConfig.silu, z, slopes[token]);
          if (token < kTokens) {
            add_to_taps(x, slopes[token], token, tap_sums[channel], links);
            if (links.has(token, 0)) bias_sums[channel] += slopes[token];
          }
          if (token >= kHalo) values[token - kHalo] = correlate(slopes, taps, token - kHalo, links);
        }
      });
      if (p.x_gradient.exists()) dx.store(p.x_gradient, place, extent);
    });
    if (p.partials == nullptr) return;
#pragma unroll
    for (int channel = 0; channel < kChannels; ++channel) {
#pragma unroll
      for (int tap = 0; tap < kWidth; ++tap) run.leave_sum(tap, channel, tap_sums[channel][tap]);
      run.leave_sum(kWidth, channel, bias_sums[channel]);
    }
  }

 private:
  static constexpr int kChannels = kConfig.channels;
  static constexpr int kTokens = kConfig.tokens;
  static constexpr int kWidth = kConfig.width;
  static constexpr int kHalo = kWidth - 1;
  static_assert(kTokens + 2 * kHalo <= 32, "one window of marks covers a patch");

  struct Filters {
    float taps[kChannels][kWidth];
    float bias[kChannels];

    __forceinline__ Filters(const Parameters& p, int first) {
      // Nothing is widened until all is asked for, since the first patch waits for this.
      Piece<Bias, kChannels> biases;
      biases.load({p.bias.data, 0, 0, p.bias.channel_stride, p.bias.type}, {0, 0, first},
                  {1, p.bias.exists() ? p.channels : 0});
      if constexpr (kConfig.dense_weight) {
        float all[kChannels * kWidth];
        load_taps<Weight>({p.weight.data, 0, 0, 1, p.weight.type}, 0, first * kWidth,
                          {1, p.channels * kWidth}, all);
#pragma unroll
        for (int i = 0; i < kChannels * kWidth; ++i) taps[i / kWidth][i % kWidth] = all[i];
      } else {
#pragma unroll
        for (int i = 0; i < kChannels; ++i) {
          load_taps<Weight>(p.weight, first + i, 0, {p.channels, kWidth}, taps[i]);
        }
      }
      biases.widen(0, bias);
    }
  };
};

}  // namespace treadle::causal_conv
