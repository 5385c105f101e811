// Rows that have seen only some of their keys: how they are summed, and how they are finished.
#pragma once

#include "attention/decode_pieces.cuh"
#include "attention/score.cuh"
#include "attention/softmax.cuh"
#include "attention/values.cuh"

namespace treadle::attention {

/// Log2 of the threads that each of `jobs` can have, with both counts rounded to powers of two.
__forceinline__ int spare_bits(int threads, int jobs) {
  return tile::count_leading_zeros(jobs - 1) - tile::count_leading_zeros(threads) - 1;
}

__forceinline__ int partial_row_floats(const PartialForm& form) {
  return partial_row_floats(4 * form.items.value);
}

__forceinline__ float* partial_slot(const DecodeParameters& parameters, u32 index) {
  return parameters.partials +
         i64{index} * (parameters.slot_rows * partial_row_floats(parameters.form));
}

/// What brings sums that were taken with `peak` to the `highest` one.
__forceinline__ float partial_weight(const PartialForm& form, float peak, float highest) {
  return tile::fast_exp2((peak - highest) * (form.natural ? kLog2E : 1));
}

/// Some items of four columns. It keeps the peak and the sum apart: their logarithm would lose the
/// sum beside a huge bias.
template <int kItems>
struct Partial {
  tile::Floats<4> output[kItems] = {};
  float peak = kLowestFloat;
  float sum = 0;

  /// The items from `item` on, evenly spread over the row.
  static __forceinline__ Partial load(const PartialForm& form, const float* row, i32 item) {
    const auto terms = *reinterpret_cast<const tile::Floats<2>*>(row + 4 * form.items.value);
    Partial loaded = {{}, terms.values[0], terms.values[1]};
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      loaded.output[i] = reinterpret_cast<const tile::Floats<4>*>(row)[item + i * apart(form)];
    }
    return loaded;
  }

  static __forceinline__ u32 apart(const PartialForm& form) {
    return static_cast<u32>(form.items.value) / kItems;
  }

  template <int kCount>
  __forceinline__ void absorb(const PartialForm& form, const Partial (&others)[kCount]) {
    float highest = peak;
#pragma unroll
    for (const Partial& other : others) highest = tile::maximum(highest, other.peak);
    const float own = partial_weight(form, peak, highest);
    combine(*this, [own](float value, float /*same*/) { return value * own; });
    peak = highest;
#pragma unroll
    for (const Partial& other : others) {
      const float weight = partial_weight(form, other.peak, highest);
      combine(other, [weight](float a, float b) { return tile::multiply_add(b, weight, a); });
    }
  }

  [[nodiscard]] __forceinline__ Partial of_lane_xor(int mask) const {
    Partial other = {{}, tile::shuffle_xor(peak, mask)};
    other.combine(*this, [mask](float, float own) { return tile::shuffle_xor(own, mask); });
    return other;
  }

 private:
  /// Sets each of the sums from itself and the other's.
  template <class Combine>
  __forceinline__ void combine(const Partial& other, Combine of) {
    sum = of(sum, other.sum);
#pragma unroll
    for (int i = 0; i < 4 * kItems; ++i) {
      float& value = output[i / 4].values[i % 4];
      value = of(value, other.output[i / 4].values[i % 4]);
    }
  }
};

/// Writes one row's O and LSE.
class ResultRow {
 public:
  /// `row` counts through the tile. One of padding has no sink.
  __forceinline__ ResultRow(const PartialForm& form, const DecodeParameters& parameters,
                            const TileRows& rows, i32 row, bool is_real = true)
      : form_(form), parameters_(parameters) {
    const ScoreParameters& score = parameters.score;
    const BatchLayout& layout = parameters.layout;
    const i32 token = parameters.shares.group.divide(rows.first + row);
    const i32 head = rows.first_head + parameters.shares.group.remainder(rows.first + row);
    output_ = static_cast<tile::u16*>(parameters.output_data) + rows.output_start +
              layout.output.offset(head, token);
    lse_at_ = rows.lse_start + layout.lse.offset(head, token);
    has_output_ = token < rows.output_tokens;
    has_lse_ = token < rows.lse_tokens;
    if (score.sinks.data != nullptr && is_real) sink_ = head_value(score.sinks, 0, head);
    scale_ = values_scale(score, form.dropout, form.descales, rows.batch, head);
  }

  /// Once every key has been seen. Returns the factor that turns the sums into O. The thread that
  /// `leads` writes LSE.
  [[nodiscard]] __forceinline__ float finish(float peak, float sum, bool leads) const {
    const float natural_peak = peak * (form_.natural ? 1 : kLn2);
    RowResult result = {sum == 0 ? 0 : tile::fast_reciprocal(sum),
                        natural_peak + tile::fast_log2(sum) * kLn2};
    if (form_.silu) result = {parameters_.score.scale, 0};
    const float bare_lse = result.lse;
    if (parameters_.score.sinks.data != nullptr) result = with_sink(result, sink_);
    if (leads && has_lse_) {
      const TermArrays& terms = parameters_.terms;
      if (form_.bare_statistics) {
        store_bare_statistics(parameters_.lse_data, terms.max, lse_at_, bare_lse, peak * kLn2);
      } else {
        parameters_.lse_data[lse_at_] = result.lse;
      }
      if (form_.softmax_terms) RowTerms::of(natural_peak, sum, sink_).store(terms, lse_at_);
    }
    return result.normaliser * scale_;
  }

  __forceinline__ void store(i32 item, const tile::Floats<4>& sums, float factor) const {
    const auto pair = [&](int i) {
      const float low = sums.values[i] * factor;
      const float high = sums.values[i + 1] * factor;
      return form_.is_bfloat16 ? tile::pack<tile::BFloat16>(low, high)
                               : tile::pack<tile::Float16>(low, high);
    };
    tile::store_global_if(has_output_, output_ + 4 * item, pair(0), pair(2));
  }

 private:
  const PartialForm& form_;
  const DecodeParameters& parameters_;
  tile::u16* output_;
  i64 lse_at_;
  bool has_output_, has_lse_;
  float sink_ = minus_infinity();
  float scale_;
};

}  // namespace treadle::attention
