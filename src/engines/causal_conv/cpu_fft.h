// A radix-2 transform for convolving real rows on the CPU.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <numbers>
#include <vector>

namespace treadle::engines {

/// Works in place on 2 x `size` reals. It takes their halves as the real and imaginary parts of a
/// polynomial modulo X^size - i, so a product of spectra is a convolution of that length, with the
/// sign changed where it wraps. A spectrum is in bit-reversed order.
class CpuFft {
 public:
  /// Nothing wraps at this size.
  static std::int64_t size_for(std::int64_t tokens, std::int64_t width) {
    const auto reals = static_cast<std::uint64_t>(tokens + std::min(tokens, width));
    return static_cast<std::int64_t>(std::bit_ceil((reals + 1) / 2));
  }

  explicit CpuFft(std::int64_t size) : size_(size), roots_(2 * size) {
    for (std::int64_t i = 0; i < 2 * size; ++i) {
      const double angle =
          std::numbers::pi * static_cast<double>(i) / static_cast<double>(2 * size);
      roots_[i] = {std::cos(angle), std::sin(angle)};
    }
  }

  [[nodiscard]] std::int64_t size() const { return size_; }

  void forward(double* data) const {
    for (std::int64_t i = 0; i < size_; ++i) set(data, i, times(at(data, i), roots_[i], false));
    for (std::int64_t half = size_ / 2; half > 0; half /= 2) butterflies(data, half, false);
  }

  void inverse(double* data) const {
    for (std::int64_t half = 1; half < size_; half *= 2) butterflies(data, half, true);
    const double scale = 1 / static_cast<double>(size_);
    for (std::int64_t i = 0; i < size_; ++i) {
      set(data, i, times(at(data, i), {roots_[i].real * scale, roots_[i].imaginary * scale}, true));
    }
  }

  /// With `b` conjugated, the product is that of a correlation.
  void add_product(const double* a, const double* b, bool conjugate, double* sum) const {
    for (std::int64_t i = 0; i < size_; ++i) {
      const Complex product = times(at(a, i), at(b, i), conjugate);
      sum[i] += product.real;
      sum[size_ + i] += product.imaginary;
    }
  }

 private:
  struct Complex {
    double real, imaginary;
  };

  static Complex times(Complex a, Complex b, bool conjugate) {
    if (conjugate) b.imaginary = -b.imaginary;
    return {a.real * b.real - a.imaginary * b.imaginary,
            a.real * b.imaginary + a.imaginary * b.real};
  }

  [[nodiscard]] Complex at(const double* data, std::int64_t i) const {
    return {data[i], data[size_ + i]};
  }
  void set(double* data, std::int64_t i, Complex value) const {
    data[i] = value.real;
    data[size_ + i] = value.imaginary;
  }

  void butterflies(double* data, std::int64_t half, bool is_inverse) const {
    const std::int64_t step = 2 * size_ / half;
    for (std::int64_t start = 0; start < size_; start += 2 * half) {
      for (std::int64_t i = 0; i < half; ++i) {
        const Complex a = at(data, start + i);
        Complex b = at(data, start + half + i);
        if (is_inverse) b = times(b, roots_[i * step], true);
        const Complex difference = {a.real - b.real, a.imaginary - b.imaginary};
        set(data, start + i, {a.real + b.real, a.imaginary + b.imaginary});
        set(data, start + half + i,
            is_inverse ? difference : times(difference, roots_[i * step], false));
      }
    }
  }

  std::int64_t size_;
  /// Half a turn.
  std::vector<Complex> roots_;
};

}  // namespace treadle::engines
