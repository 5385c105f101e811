// The running totals of reductions.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <type_traits>

#include "pointwise/fold.h"
#include "treadle/tensor.h"

namespace treadle::engines::cpu {

using pointwise::Fold;

/// A running total is a double or an int64, by the type of the values.
union Total {
  double real;
  tile::i64 integer;
};

template <class T>
auto& value_in(Total& total) {
  if constexpr (std::is_floating_point_v<T>) {
    return total.real;
  } else {
    return total.integer;
  }
}

template <class T>
using Wide = std::conditional_t<std::is_floating_point_v<T>, double, tile::i64>;

/// Calls `body` with a constant that combines as `fold` does, so that its loops do not ask.
template <class Body>
void with_combiner(Fold fold, const Body& body) {
  using enum Fold;
  if (fold == kProduct) return body(std::integral_constant<Fold, kProduct>());
  if (fold == kMin) return body(std::integral_constant<Fold, kMin>());
  if (fold == kMax || fold == kMaxFromZero) return body(std::integral_constant<Fold, kMax>());
  body(std::integral_constant<Fold, kSum>());
}

template <Fold kFold, class T>
void fold_across(Total* totals, const T* values, int count) {
  for (int k = 0; k < count; ++k) {
    value_in<T>(totals[k]) = pointwise::combine<Wide<T>>(kFold, value_in<T>(totals[k]), values[k]);
  }
}

template <Fold kFold, class T>
void fold_along(Total& total, const T* values, int count) {
  // One running total would wait for each addition in turn.
  constexpr int kTotals = 8;
  std::array<Total, kTotals> totals;
  for (Total& part : totals) value_in<T>(part) = pointwise::empty_total<Wide<T>>(kFold);
  int k = 0;
  for (; k + kTotals <= count; k += kTotals) fold_across<kFold>(totals.data(), values + k, kTotals);
  fold_across<kFold>(totals.data(), values + k, count - k);
  for (Total& part : totals) fold_across<kFold>(&total, &value_in<T>(part), 1);
}

/// The result of folding `count` values.
template <class T>
T finished(Fold fold, Total total, std::int64_t count) {
  Wide<T> value = value_in<T>(total);
  if (fold == Fold::kMean) value /= count;
  if (fold == Fold::kRootOfSum) value = std::sqrt(value);
  return static_cast<T>(value);
}

/// Calls `body(T{})` with the C++ type of values that can be folded.
template <class Body>
void with_total_type(DataType held, const Body& body) {
  if (held == DataType::kFloat32) body(float{});
  if (held == DataType::kFloat64) body(double{});
  if (held == DataType::kInt64) body(tile::i64{});
}

}  // namespace treadle::engines::cpu
