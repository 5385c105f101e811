// The CPU's version of kernels/pointwise/functions.cuh.
#pragma once

#include <cmath>
#include <concepts>
#include <numbers>

#include "pointwise/arithmetic.h"

namespace treadle::engines::cpu::functions {

using namespace pointwise;
using pointwise::magnitude;
using pointwise::modulo;
using std::ceil, std::floor, std::pow, std::exp, std::expm1, std::log, std::sqrt, std::sin,
    std::cos, std::tan, std::erf, std::tanh;

template <std::floating_point T>
T modulo(T a, T b) {
  return std::fmod(a, b);
}
template <std::floating_point T>
T magnitude(T x) {
  return std::abs(x);
}
template <class T>
T rsqrt(T x) {
  return 1 / std::sqrt(x);
}
template <class T>
T normal_cdf(T x) {
  return std::erfc(-x / std::numbers::sqrt2_v<T>) / 2;
}
template <class T>
T sigmoid(T x) {
  return 1 / (1 + std::exp(-x));
}
template <class T>
T softplus(T x) {
  return larger_of(x, T{0}) + std::log1p(std::exp(-std::abs(x)));
}

}  // namespace treadle::engines::cpu::functions
