// Adds blocks of dS to the sums of dBias. L2 takes about as long over part of a sector as over all
// of it, so each instruction fills its sectors where it can.
#pragma once

#include "attention/backward_parameters.h"
#include "attention/score.cuh"

namespace treadle::attention {

/// For sums in floats, where rows are keys. Eight lanes have neighbouring keys.
template <int kBlock>
__forceinline__ void add_to_bias_sums_by_keys(const BiasSums& sums, const Visibility& visibility,
                                              int batch, int head, const ThreadRows& rows,
                                              int first_query,
                                              const tile::Accumulator<kBlock>& gradients) {
  const int own_query = first_query + tile::fragment_column();
  const auto stride = static_cast<u32>(sums.row_stride);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float* own = static_cast<float*>(sums.data) + batch * sums.batch_stride +
                 head * sums.head_stride + own_query * sums.row_stride +
                 rows.token[half] * sums.column_stride;
    const int real = rows.token[half] < visibility.rows ? visibility.columns - own_query : 0;
#pragma unroll
    for (int column = 0; column < kBlock; column += 8, own += 8 * u64{stride}) {
      // Otherwise all the addresses are worked out first, which spills.
      tile::pin(own);
      tile::atomic_accumulate_if(column < real, own, gradients.values[column / 2 + 2 * half]);
      tile::atomic_accumulate_if(column + 1 < real, own + stride,
                                 gradients.values[column / 2 + 2 * half + 1]);
    }
  }
}

/// Neighbouring lanes trade a pair each, and then add four columns of the row at once.
template <int kBlock>
__forceinline__ void add_in_fours(float* own, const tile::Accumulator<kBlock>& terms, int half) {
  const bool odd = tile::lane_index() % 2 == 1;
  own += odd ? 6 : 0;
#pragma unroll
  for (int column = 0; column < kBlock; column += 16) {
    const float* const left = &terms.values[column / 2 + 2 * half];
    tile::Floats<4> four;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float received = tile::shuffle_xor(odd ? left[i] : left[4 + i], 1);
      four.values[i] = odd ? received : left[i];
      four.values[2 + i] = odd ? left[4 + i] : received;
    }
    tile::atomic_accumulate(own + column, four);
  }
}

/// Writes a row of a 16-bit or float32 gradient in runs of 16 or 8 bytes.
template <class Value, int kBlock>
__forceinline__ void store_in_runs(Value* row, const tile::Accumulator<kBlock>& terms, int half) {
  if constexpr (sizeof(Value) == 2) {
    tile::store_scaled_row(row, terms, half, {1, 1}, true);
  } else {
    tile::store_float_row(row, terms, half, 1);
  }
}

/// For `kDirect`, where rows are keys.
template <Scalar kType, int kBlock>
__forceinline__ void store_bias_gradient_by_keys(const BiasSums& sums, const Visibility& visibility,
                                                 int batch, int head, const ThreadRows& rows,
                                                 int first_query,
                                                 const tile::Accumulator<kBlock>& gradients) {
  const i64 start = batch * sums.batch_stride + head * sums.head_stride;
#pragma unroll
  for (int i = 0; i < gradients.kCount; ++i) {
    const int key = rows.token[gradients.half(i)];
    const int query = first_query + tile::fragment_column() + gradients.column(i);
    if (key >= visibility.rows || query >= visibility.columns) continue;
    store_value(sums.data, kType, start + query * sums.row_stride + key * sums.column_stride,
                gradients.values[i]);
  }
}

/// Where rows are queries. The whole warp calls it. `kType` is the bias's.
template <Scalar kType, class Work, int kBlock>
__forceinline__ void add_to_bias_sums(const BiasSums& sums, const Work& work,
                                      const ThreadRows& rows, int first_key,
                                      const tile::Accumulator<kBlock>& gradients) {
  const int own_key = first_key + tile::fragment_column();
  const auto place = [&](int half, int key) {
    return work.batch * sums.batch_stride + (work.first_head + rows.head[half]) * sums.head_stride +
           rows.token[half] * sums.row_stride + key * sums.column_stride;
  };
  const auto for_each_term = [&](auto add) {
#pragma unroll
    for (int i = 0; i < gradients.kCount; ++i) {
      const int half = gradients.half(i);
      const int key = own_key + gradients.column(i);
      if (rows.token[half] >= work.visibility.rows || key >= work.visibility.columns) continue;
      add(place(half, key), gradients.values[i]);
    }
  };
  using Value = typename ScalarType<kType>::Type;
  const bool is_direct = sizeof(Value) <= 4 && sums.mode == BiasSums::Mode::kDirect;
  const bool is_whole = rows.token[1] < work.visibility.rows &&
                        first_key + kBlock <= work.visibility.columns &&
                        first_key % (is_direct ? 8 : 4) == 0;
  if (kBlock % 16 == 0 && sums.is_lined_up && !tile::any_lane(!is_whole)) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (!is_direct) {
        add_in_fours(static_cast<float*>(sums.data) + place(half, own_key), gradients, half);
      } else if constexpr (sizeof(Value) <= 4) {
        store_in_runs(static_cast<Value*>(sums.data) + place(half, first_key), gradients, half);
      }
    }
  } else if (is_direct) {
    for_each_term([&](i64 at, float term) { store_value(sums.data, kType, at, term); });
  } else if (sums.mode == BiasSums::Mode::kFloat) {
    for_each_term([&](i64 at, float term) {
      tile::atomic_accumulate(static_cast<float*>(sums.data) + at, term);
    });
  } else if (sums.mode == BiasSums::Mode::kFindLargest) {
    u32 largest = 0;
    for_each_term([&](i64 /*at*/, float term) {
      largest = tile::greater(largest, tile::bits_of(tile::absolute(term)));
    });
    if (largest > *sums.largest) tile::atomic_maximum(sums.largest, largest);
  } else {
    const float units = tile::float_from_bits((127 - sums.unit_exponent()) << 23);
    for_each_term([&](i64 at, float term) {
      tile::atomic_accumulate(static_cast<u64*>(sums.data) + at, static_cast<i64>(term * units));
    });
  }
}

}  // namespace treadle::attention
