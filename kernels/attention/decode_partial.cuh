// Four columns of a row that has seen only some of its keys.
#pragma once

#include "attention/decode_pieces.cuh"
#include "attention/score.cuh"
#include "attention/softmax.cuh"
#include "attention/values.cuh"

namespace treadle::attention {

/// It keeps the peak and the sum apart: their logarithm would lose the sum beside a huge bias.
struct Partial {
  tile::Floats<4> output = {};
  float peak = kLowestFloat;
  float sum = 0;

  /// `item` counts through a tile's rows.
  static __forceinline__ Partial load(const PartialForm& form, const float* rows, i32 item) {
    const float* const row = rows + form.items.divide(item) * row_floats(form);
    const auto softmax = *reinterpret_cast<const tile::Floats<2>*>(row + 4 * form.items.value);
    return {reinterpret_cast<const tile::Floats<4>*>(row)[form.items.remainder(item)],
            softmax.values[0], softmax.values[1]};
  }

  __forceinline__ void store(const PartialForm& form, float* rows, i32 item) const {
    float* const row = rows + form.items.divide(item) * row_floats(form);
    reinterpret_cast<tile::Floats<4>*>(row)[form.items.remainder(item)] = output;
    if (form.items.remainder(item) == 0)
      *reinterpret_cast<tile::Floats<2>*>(row + 4 * form.items.value) = {{peak, sum}};
  }

  static __forceinline__ int row_floats(const PartialForm& form) {
    return partial_row_floats(4 * form.items.value);
  }

  static __forceinline__ float* slot(const DecodeParameters& parameters, u32 index) {
    return parameters.partials + i64{index} * (parameters.slot_rows * row_floats(parameters.form));
  }

  template <int kCount>
  __forceinline__ void absorb(const PartialForm& form, const Partial (&others)[kCount]) {
    float highest = peak;
#pragma unroll
    for (const Partial& other : others) highest = tile::maximum(highest, other.peak);
    const auto weight_of = [&](float own) {
      return tile::fast_exp2((own - highest) * (form.natural ? kLog2E : 1));
    };
    const float own = weight_of(peak);
#pragma unroll
    for (float& value : output.values) value *= own;
    sum *= own;
    peak = highest;
#pragma unroll
    for (const Partial& other : others) {
      const float weight = weight_of(other.peak);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        output.values[i] = tile::multiply_add(other.output.values[i], weight, output.values[i]);
      }
      sum = tile::multiply_add(other.sum, weight, sum);
    }
  }

  [[nodiscard]] __forceinline__ Partial of_lane_xor(int mask) const {
    Partial other = {{}, tile::shuffle_xor(peak, mask), tile::shuffle_xor(sum, mask)};
#pragma unroll
    for (int i = 0; i < 4; ++i) other.output.values[i] = tile::shuffle_xor(output.values[i], mask);
    return other;
  }

  /// Writes O and LSE, once every key has been seen.
  __forceinline__ void finish(const PartialForm& form, const DecodeParameters& parameters,
                              const TileRows& rows, i32 item) const {
    const ScoreParameters& score = parameters.score;
    const i32 row = rows.first + form.items.divide(item);
    const i32 token = parameters.shares.group.divide(row);
    const i32 head = rows.first_head + parameters.shares.group.remainder(row);
    RowResult result = {sum == 0 ? 0 : tile::fast_reciprocal(sum),
                        peak * (form.natural ? 1 : kLn2) + tile::fast_log2(sum) * kLn2};
    if (form.silu) result = {score.scale, 0};
    const float bare_lse = result.lse;
    if (score.sinks.data != nullptr) result = with_sink(result, head_value(score.sinks, 0, head));
    result.normaliser *= values_scale(score, form.dropout, form.descales, rows.batch, head);
    const auto pair = [&](int i) {
      const float low = output.values[i] * result.normaliser;
      const float high = output.values[i + 1] * result.normaliser;
      return form.is_bfloat16 ? tile::pack<tile::BFloat16>(low, high)
                              : tile::pack<tile::Float16>(low, high);
    };
    const BatchLayout& layout = parameters.layout;
    auto* const to = static_cast<tile::u16*>(parameters.output_data) + rows.output_start +
                     layout.output.offset(head, token) + form.items.remainder(item) * 4;
    tile::store_global_if(token < rows.output_tokens, to, pair(0), pair(2));
    if (form.items.remainder(item) == 0 && token < rows.lse_tokens) {
      const i64 at = rows.lse_start + layout.lse.offset(head, token);
      if (form.bare_statistics) {
        store_bare_statistics(parameters.lse_data, parameters.terms.max, at, bare_lse, peak * kLn2);
      } else {
        parameters.lse_data[at] = result.lse;
      }
      if (form.softmax_terms) {
        const float sink =
            score.sinks.data != nullptr ? head_value(score.sinks, 0, head) : minus_infinity();
        RowTerms::of(peak * (form.natural ? 1 : kLn2), sum, sink).store(parameters.terms, at);
      }
    }
  }
};

}  // namespace treadle::attention
