// Writes a finished tile's O, in FP8 or 16 bits, with LSE and the largest magnitudes.
#pragma once

#include "attention/forward_output.cuh"
#include "tile/float8_products.cuh"

namespace treadle::attention {

/// Weights reach 256 before they are rounded, so that e4m3 keeps 17 octaves of them.
inline constexpr int kWeightLift = 8;
using Float8Softmax = Softmax<false, kWeightLift>;

__forceinline__ float value_or_one(const float* value) { return value == nullptr ? 1 : *value; }

/// Magnitudes order as their bits do, and NaN comes last.
__forceinline__ void raise_amax(float* amax, float magnitude) {
  const u32 largest = tile::warp_maximum(tile::bits_of(magnitude));
  if (amax != nullptr && tile::lane_index() == 0 && largest != 0) {
    tile::atomic_maximum(reinterpret_cast<u32*>(amax), largest);
  }
}

template <class Output>
__forceinline__ void store_four(bool wanted, Output* to, float a, float b, float c, float d) {
  if constexpr (sizeof(Output) == 2) {
    tile::store_global_if(wanted, to, tile::pack<Output>(a, b), tile::pack<Output>(c, d));
  } else {
    tile::store_global_if(wanted, to, tile::pack_four_float8<Output>(a, b, c, d));
  }
}

/// A sink counts as one more weight. 0 for a row that sees no key.
template <ForwardConfig kConfig>
__forceinline__ float largest_weight_of(const ForwardParameters& parameters,
                                        const Float8Softmax& softmax, int half, int head) {
  const RowResult keys = softmax.finish(half);
  if constexpr (!kConfig.sinks) return keys.normaliser * (1 << kWeightLift);
  const float sink = head_value(parameters.score.sinks, 0, head);
  const RowResult all = with_sink(keys, sink);
  const float of_sink = keys.normaliser == 0 ? 0 : tile::fast_exp2((sink - all.lse) * kLog2E);
  return tile::maximum(all.normaliser * (1 << kWeightLift), of_sink);
}

/// `sums` has its columns in the order of transposer.cuh.
template <ForwardConfig kConfig>
__forceinline__ void write_float8_tile(const ForwardParameters& parameters, const Work& work,
                                       int warp, const Float8Softmax& softmax,
                                       const tile::Accumulator<kConfig.v_size>& sums) {
  using Output = typename ScalarType<kConfig.float8.output>::Type;
  const Float8Parameters& scaling = parameters.float8;
  const int first_token =
      work.shares[warp / 4].first_token + (warp % 4 * 16 >> parameters.pack_shift);
  OutputWriter<kConfig> writer(parameters, work, warp, first_token);
  writer.finish(softmax);

  const ThreadRows rows(parameters.pack_shift, first_token);
  const float weights = value_or_one(scaling.weight_scale) * value_or_one(scaling.weight_descale);
  float output_amax = 0;
  float weights_amax = 0;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float normaliser = writer.normaliser(half) * weights;
    const float factor = normaliser * value_or_one(scaling.output_scale);
    Output* const row = static_cast<Output*>(parameters.output_data) + work.output_start +
                        parameters.output.offset(rows.head[half], rows.token[half]) +
                        2 * tile::fragment_column();
    float largest = 0;
#pragma unroll
    for (int column = 0; column < kConfig.v_size; column += 16) {
      const float* const own = &sums.values[column / 2 + 2 * half];
      store_four(rows.token[half] < work.output_rows, row + column, own[0] * factor,
                 own[4] * factor, own[1] * factor, own[5] * factor);
      if constexpr (kConfig.float8.output_amax) {
#pragma unroll
        for (int i = 0; i < 4; ++i)
          largest = tile::maximum_or_nan(largest, tile::absolute(own[i / 2 * 4 + i % 2]));
      }
    }
    const float largest_weight =
        largest_weight_of<kConfig>(parameters, softmax, half, work.first_head + rows.head[half]);
    if (rows.token[half] < work.visibility.rows) {
      output_amax = tile::maximum_or_nan(output_amax, tile::absolute(largest * normaliser));
      weights_amax = tile::maximum(weights_amax, largest_weight);
    }
  }
  if constexpr (kConfig.float8.output_amax) raise_amax(scaling.output_amax, output_amax);
  raise_amax(scaling.weights_amax, weights_amax);
}

}  // namespace treadle::attention
