// The patches that one thread works through, and the sums that its team leaves.
#pragma once

#include "causal_conv/patch.cuh"

namespace treadle::causal_conv {

template <class Element, Config kConfig>
class Run {
 public:
  /// `written` has `rows` rows for each channel.
  __forceinline__ Run(const Parameters& p, const View& written, int rows = 1) : p_(p) {
    const Deal& deal = p.deal;
    const i64 number = thread_number(kConfig.threads);
    const i64 team = number >> lane_bits();
    // Neighbours in the grid are neighbours in memory.
    const int inner_count = kConfig.along_tokens ? deal.runs : deal.channel_groups;
    const int outer_count = kConfig.along_tokens ? deal.channel_groups : deal.runs;
    const i64 rest = team / inner_count;
    const auto inner = static_cast<int>(team - rest * inner_count);
    batch_ = static_cast<int>(rest / outer_count);
    const auto outer = static_cast<int>(rest - i64{batch_} * outer_count);
    run_ = kConfig.along_tokens ? inner : outer;
    channel_ = (kConfig.along_tokens ? outer : inner) * kConfig.channels;

    const int length = deal.steps * kConfig.patches * stride();
    first_ = run_ * length + lane() * kConfig.tokens;
    if (kConfig.along_tokens && deal.shifts) {
      first_ -= static_cast<int>(written.offset(batch_, channel_ * rows, 0)) &
                static_cast<int>(16 / sizeof(Element) - 1);
    }
    end_ = batch_ < p.batch ? tile::lesser(first_ + length, p.tokens) : first_;
  }

  [[nodiscard]] __forceinline__ int channel() const { return channel_; }

  /// Calls `load(place, inputs)` for several patches, and then `compute(place, inputs)` for each.
  template <class Inputs, class Load, class Compute>
  __forceinline__ void for_each_patch(const Load& load, const Compute& compute) const {
#pragma unroll 1
    for (int token = first_; token < end_; token += kConfig.patches * stride()) {
      Inputs inputs[kConfig.patches];
#pragma unroll
      for (int i = 0; i < kConfig.patches; ++i) load(place(token, i), inputs[i]);
#pragma unroll
      for (int i = 0; i < kConfig.patches; ++i) compute(place(token, i), inputs[i]);
    }
  }

  /// Stores the team's total as sum number `index` of one of its channels. Every thread calls it.
  __forceinline__ void leave_sum(int index, int channel, float sum) const {
    for (int mask = 1; mask < 1 << lane_bits(); mask *= 2) sum += tile::shuffle_xor(sum, mask);
    if (lane() != 0 || batch_ >= p_.batch || channel_ + channel >= p_.channels) return;
    const i64 row = i64{batch_} * p_.deal.runs + run_;
    p_.partials[(row * p_.sums() + index) * p_.channels + channel_ + channel] = sum;
  }

 private:
  [[nodiscard]] __forceinline__ int lane_bits() const {
    return kConfig.along_tokens ? p_.deal.lane_bits : 0;
  }
  [[nodiscard]] __forceinline__ int lane() const {
    return tile::thread_index() & ((1 << lane_bits()) - 1);
  }
  [[nodiscard]] __forceinline__ int stride() const { return kConfig.tokens << lane_bits(); }
  [[nodiscard]] __forceinline__ Place place(int token, int patch) const {
    return {batch_, channel_, token + patch * stride()};
  }

  const Parameters& p_;
  int batch_, channel_, run_, first_, end_;
};

}  // namespace treadle::causal_conv
