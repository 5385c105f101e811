// What states add to a convolution. These run after the main kernel, with a thread for each
// sequence and channel, and touch only the first and last few tokens.
#pragma once

#include "causal_conv/scalars.cuh"

namespace treadle::causal_conv {

/// A `kWidth` that is not 0 unrolls the loops, so that their loads overlap.
template <int kWidth>
class Sequence {
 public:
  __forceinline__ Sequence(const Parameters& p, int block_threads) : p_(p) {
    const i64 thread = thread_number(block_threads);
    number_ = thread / p.channels;
    channel_ = static_cast<int>(thread % p.channels);
    batch_ = p.has_offsets ? 0 : number_;
    length_ = p.tokens;
    if (!p.has_offsets || number_ >= p.sequences) return;
    start_ = tile::clamp<i64>(read_integer(p.indices, 0, number_), 0, p.tokens);
    const i64 end = tile::clamp<i64>(read_integer(p.indices, 0, number_ + 1), start_, p.tokens);
    length_ = static_cast<int>(end - start_);
  }

  __forceinline__ void forward() const {
    if (number_ >= p_.sequences) return;
    for (int token = 0; token < head() && p_.output.exists(); ++token) {
      write(p_.output, batch_, channel_, start_ + token, activate(p_.silu, sum_at(token)));
    }
    for (int column = 0; column < p_.state_length && p_.final_state.exists(); ++column) {
      write(p_.final_state, number_, channel_, column, input(length_ - p_.state_length + column));
    }
  }

  __forceinline__ void backward() const {
    if (number_ >= p_.sequences) return;
    for (int token = 0; token < head(); ++token) {
      const float gradient = read(p_.output_gradient, batch_, channel_, start_ + token);
      slope(token) = slope_at(p_.silu, sum_at(token), gradient);
    }
    if (p_.partials != nullptr && p_.state.exists()) leave_sums();
    for (int column = 0; column < p_.state_length && p_.state_gradient.exists(); ++column) {
      write(p_.state_gradient, number_, channel_, column, gradient_at(column - p_.state_length));
    }
    if (!p_.x_gradient.exists()) return;
    const int tail = length_ - (p_.final_state_gradient.exists() ? p_.state_length : 0);
    for (int token = 0; token < head(); ++token) add_to_x_gradient(token);
    for (int token = tile::greater(tail, head()); token < length_; ++token)
      add_to_x_gradient(token);
  }

 private:
  [[nodiscard]] __forceinline__ int width() const { return kWidth > 0 ? kWidth : p_.width; }

  /// The tokens that see the initial state.
  [[nodiscard]] __forceinline__ int head() const {
    return p_.state.exists() ? tile::lesser(length_, width() - 1) : 0;
  }

  /// Negative tokens are the history.
  [[nodiscard]] __forceinline__ float input(int token) const {
    if (token >= 0) return read(p_.x, batch_, channel_, start_ + token);
    return p_.state.exists() ? read(p_.state, number_, channel_, p_.state_length + token) : 0;
  }

  [[nodiscard]] __forceinline__ float tap(int lag) const {
    return read(p_.weight, 0, channel_, width() - 1 - lag);
  }

  [[nodiscard]] __forceinline__ float sum_at(int token) const {
    float sum = read_bias(p_, channel_);
    for (int lag = width() - 1; lag >= 0; --lag) {
      sum = multiply_add(tap(lag), input(token - lag), sum);
    }
    return sum;
  }

  [[nodiscard]] __forceinline__ float& slope(int token) const {
    return p_.head_slopes[(number_ * (width() - 1) + token) * p_.channels + channel_];
  }

  /// What the head and the final state pass to an input.
  [[nodiscard]] __forceinline__ float gradient_at(int token) const {
    const int column = token - (length_ - p_.state_length);
    float sum = column >= 0 && p_.final_state_gradient.exists()
                    ? read(p_.final_state_gradient, number_, channel_, column)
                    : 0;
    for (int later = tile::greater(token, 0); later < tile::lesser(head(), token + width());
         ++later) {
      sum = multiply_add(tap(later - token), slope(later), sum);
    }
    return sum;
  }

  __forceinline__ void add_to_x_gradient(int token) const {
    const float sum = read(p_.x_gradient, batch_, channel_, start_ + token) + gradient_at(token);
    write(p_.x_gradient, batch_, channel_, start_ + token, sum);
  }

  __forceinline__ void leave_sums() const {
    const i64 row = p_.partial_rows - p_.sequences + number_;
    for (int index = 0; index <= width(); ++index) {
      float sum = 0;
      for (int token = 0; token < head(); ++token) {
        sum += slope(token) * (index < width() ? input(token - (width() - 1) + index) : 1);
      }
      p_.partials[(row * p_.sums() + index) * p_.channels + channel_] = sum;
    }
  }

  const Parameters& p_;
  i64 number_, batch_, start_ = 0;
  int channel_, length_;
};

}  // namespace treadle::causal_conv
