// Clears the sums of dBias before the passes, and rounds them into the gradient afterwards.
#pragma once

#include "attention/backward_rows.cuh"

namespace treadle::attention {

__forceinline__ void clear_or_round_one(const BiasParameters& p, i64 i) {
  const bool fixed_point = p.sums.mode == BiasSums::Mode::kFixedPoint;
  i64* const fixed = static_cast<i64*>(p.sums.data) + i;
  float* const floating = static_cast<float*>(p.sums.data) + i;
  if (p.gradient == nullptr) {
    if (fixed_point && i == 0) *p.sums.largest = 0;
    if (fixed_point) *fixed = 0;
    if (!fixed_point) *floating = 0;
    return;
  }
  i64 at = p.is_row_major ? i : 0;
  i64 rest = i;
  for (int dim = 3; dim >= 0 && !p.is_row_major; rest /= p.dims[dim--])
    at += rest % p.dims[dim] * p.strides[dim];
  float sum = p.sums.mode == BiasSums::Mode::kFloat ? *floating : 0;
  if (fixed_point) {
    // A term that is not finite has no fixed-point form, and spoils every sum.
    const bool finite = *p.sums.largest < tile::bits_of(-minus_infinity());
    const float unit = tile::float_from_bits((127 + p.sums.unit_exponent()) << 23);
    sum = finite ? static_cast<float>(*fixed) * unit : tile::float_from_bits(0x7fc00000);
  }
  store_value(p.gradient, p.type, at, sum);
}

__forceinline__ void clear_or_round_four(const BiasParameters& p, i64 i) {
  Four* const sums = static_cast<Four*>(p.sums.data) + i;
  if (p.gradient == nullptr) {
    *sums = {};
    return;
  }
  const Four four = p.sums.mode == BiasSums::Mode::kFloat ? *sums : Four{};
  if (p.type == Scalar::kFloat32) {
    store_four(static_cast<float*>(p.gradient) + 4 * i, 0, p.type, four);
  } else {
    store_four(static_cast<tile::u16*>(p.gradient) + 4 * i, 0, p.type, four);
  }
}

__forceinline__ void clear_or_round_bias_sums(const BiasParameters& p) {
  const i64 count = p.dims[0] * p.dims[1] * p.dims[2] * p.dims[3];
  const i64 own = i64{tile::block_index()} * kRowThreads + tile::thread_index();
  const i64 threads = i64{tile::block_count()} * kRowThreads;
#pragma unroll 1
  for (i64 i = own; i < p.fours; i += threads) clear_or_round_four(p, i);
#pragma unroll 1
  for (i64 i = 4 * p.fours + own; i < count; i += threads) clear_or_round_one(p, i);
}

}  // namespace treadle::attention
